"""torch_xla. Only `backend` may be imported where torch_xla is absent."""

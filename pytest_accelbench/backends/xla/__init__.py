"""torch_xla. Only `backend` and `autocast` may be imported where torch_xla is absent."""

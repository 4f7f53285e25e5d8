"""`accelbench doctor`."""

"""Child pytest processes, device leases and ranks."""

"""One small protocol, and one file for each family of devices."""

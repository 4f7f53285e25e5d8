"""Other libraries' private names, and the differences between their versions."""

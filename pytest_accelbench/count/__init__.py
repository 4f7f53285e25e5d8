"""The work of one call, counted with no clock."""

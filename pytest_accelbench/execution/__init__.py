"""A running case: where it runs, what is in force, and its rows."""

"""A function, its inputs and a mode as one plain callable."""

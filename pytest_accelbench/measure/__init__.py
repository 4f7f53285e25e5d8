"""From a function and its inputs to a measurement. Nothing here knows of pytest."""

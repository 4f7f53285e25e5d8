"""Walk, copy, place, snapshot and restore a call's objects."""

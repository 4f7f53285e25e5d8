"""From flags and markers to cases."""

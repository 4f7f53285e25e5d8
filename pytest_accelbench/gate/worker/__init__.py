"""All that runs inside a side. The rest of the gate runs in the parent."""

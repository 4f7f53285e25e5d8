"""`accelbench history`: from saved runs to their steps and creep."""

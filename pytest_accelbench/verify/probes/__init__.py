"""The probes of the second check. Each module has one function, `probe(trials)`, which `checks.PROBES` lists."""

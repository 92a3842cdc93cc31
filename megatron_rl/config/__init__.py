"""Flags, a config file or keywords to a run's frozen settings, with every check that needs no weights."""

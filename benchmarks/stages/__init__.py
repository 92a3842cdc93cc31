"""One command that checks, profiles and races this package on a GPU machine with no network."""

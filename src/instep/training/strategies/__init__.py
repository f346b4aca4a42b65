"""One abstract strategy, and a file for each kind."""

"""Copies of a loop's state in the launchers' memory, from which the next workers go on after a failure."""

"""Save a job's state, and restore it onto any strategy."""

"""Errors, checks, and every private name of another library."""

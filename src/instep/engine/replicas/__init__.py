"""Replicas: their contexts, their values, and running a function on each."""

"""Rewrites of a graph. They decide what each device computes, and what travels between devices."""

"""Strategies, Keras's loops under them, and carrying batches to their replicas."""

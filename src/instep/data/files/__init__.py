"""Datasets of files, which the workers read a block each at a time."""

"""Faster forms of some operations and collectives, most of them for the CPU. They agree with XLA's to rounding."""

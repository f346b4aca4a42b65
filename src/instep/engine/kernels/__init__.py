"""Faster forms of some operations for the CPU. Each gives the stock operation's values, to float rounding."""

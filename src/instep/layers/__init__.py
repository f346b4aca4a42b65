"""Keras layers that would otherwise need TensorFlow."""

from instep.layers import text_inputs
from instep.layers.string_lookup import StringLookup

__all__ = ["StringLookup"]

text_inputs.install()

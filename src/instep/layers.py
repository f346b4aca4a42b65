"""Keras layers that would otherwise need TensorFlow."""

import instep.training.strategies.base  # noqa: F401 - Its changes to Keras's loops must lie beneath those for text.
from instep.data.layers import text_inputs
from instep.data.layers.string_lookup import StringLookup

__all__ = ["StringLookup"]

text_inputs.install()

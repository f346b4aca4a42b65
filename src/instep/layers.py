"""Keras layers that would otherwise need TensorFlow."""

import instep.training.adapting
import instep.training.strategies.base  # noqa: F401 - Its changes to Keras's loops must lie beneath those for text.
from instep.data.layers import text_inputs
from instep.data.layers.feature_space import FeatureSpace
from instep.data.layers.hashing import HashedCrossing, Hashing
from instep.data.layers.lookup import IntegerLookup, StringLookup
from instep.data.layers.vectorization import TextVectorization

__all__ = ["FeatureSpace", "HashedCrossing", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization"]

text_inputs.install()

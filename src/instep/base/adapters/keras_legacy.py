"""A name that Keras has only as `tf.keras`, and that most custom loops use."""

import keras
from keras.src.legacy.losses import Reduction


def add_reduction() -> None:
    """Make `keras.losses.Reduction` exist."""
    vars(keras.losses).setdefault("Reduction", Reduction)

"""The small recipes' models. They take raw pixels, channels last, give class probabilities, and use stock layers."""

from collections.abc import Sequence

import keras
from keras import layers


def digits_cnn(data_format: str = "channels_last") -> keras.Model:
    """For 8x8x1 images with pixels from 0 to 16."""
    body = [
        layers.Conv2D(16, 3, padding="same", activation="relu", data_format=data_format),
        layers.Conv2D(32, 3, strides=2, padding="same", activation="relu", data_format=data_format),
    ]
    return _classifier("digits_cnn", 8, 16, body, 0.3, data_format)


def mnist_cnn(data_format: str = "channels_last") -> keras.Model:
    """For 28x28x1 images with pixels from 0 to 255."""
    body = [
        layers.Conv2D(32, 3, padding="same", activation="relu", data_format=data_format),
        layers.MaxPooling2D(data_format=data_format),
        layers.Conv2D(64, 3, padding="same", activation="relu", data_format=data_format),
        layers.MaxPooling2D(data_format=data_format),
    ]
    return _classifier("mnist_cnn", 28, 255, body, 0.2, data_format)


def _classifier(
    name: str, side: int, white: int, body: Sequence[keras.Layer], dropout: float, data_format: str
) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((side, side, 1)),
            layers.Rescaling(1 / white),
            *([layers.Permute((3, 1, 2))] if data_format == "channels_first" else []),
            *body,
            layers.Flatten(data_format),
            layers.Dense(128, activation="relu"),
            layers.Dropout(dropout),
            layers.Dense(10, activation="softmax", dtype="float32"),
        ],
        name=name,
    )

"""Residual networks from stock Keras layers. They take raw pixels, channels last, and give class probabilities.

The layers have the names of torchvision's and timm's, with "_" for ".".
"""

import math
from collections.abc import Sequence
from typing import Any

from instep.base.errors import InputError

import keras
from keras import layers

WEIGHT_DECAY = 1e-4
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CIFAR_MEAN, _CIFAR_STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
# The blocks of each stage. From 50 layers on they are bottlenecks.
STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def cifar_resnet(size: int = 56, classes: int = 10, data_format: str = "channels_last") -> keras.Model:
    """He et al.'s network of `size` = 6n + 2 layers for 32x32x3 images. Its shortcuts have no weights."""
    if size < 8 or size % 6 != 2:
        raise InputError(f"size is {size}, and this ResNet has 6n + 2 layers. Use 20, 32, 56 or the like.")
    parts = _Parts(data_format)
    images = keras.Input((32, 32, 3), name="image")
    x = _relu(parts.normalised(parts.convolved(parts.scaled(images, _CIFAR_MEAN, _CIFAR_STD), "conv1", 16, 3), "bn1"))
    for stage, width in enumerate((16, 32, 64), 1):
        for block in range(size // 6):
            stride = 2 if stage > 1 and not block else 1
            branch = parts.branch(x, f"layer{stage}_{block}", [(width, 3, stride), (width, 3, 1)])
            x = _relu(layers.Add()([branch, x if stride == 1 else parts.halved_and_widened(x)]))
    return keras.Model(images, parts.head(x, classes), name=f"cifar_resnet{size}")


def imagenet_resnet(
    size: int = 50,
    classes: int = 1000,
    data_format: str = "channels_last",
    *,
    side: int = 224,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    initializer: str | None = None,
    weight_decay: float = WEIGHT_DECAY,
    scales_features: bool = False,
) -> keras.Model:
    """ResNet v1.5, in which a bottleneck's 3x3 convolution has the stride.

    Args:
        size: 18, 34, 50, 101, 152 or 200 layers.
        classes: The number of classes.
        data_format: The layout inside the model.
        side: The images' height and width.
        mean: Of each channel, on a scale from 0 to 1.
        std: Likewise.
        initializer: For the convolutions, in place of He's.
        weight_decay: On the kernels, as a penalty in the loss.
        scales_features: Standardise each image's features before the last layer. That adds no weights.
    """
    if size not in STAGES:
        raise InputError(f"size is {size}. Use one of {tuple(STAGES)}.")
    parts = _Parts(data_format, initializer, weight_decay)
    images = keras.Input((side, side, 3), name="image")
    x = _relu(parts.normalised(parts.convolved(parts.scaled(images, mean, std), "conv1", 64, 7, 2), "bn1"))
    x = layers.MaxPooling2D(3, 2, data_format=data_format)(layers.ZeroPadding2D(1, data_format)(x))
    for stage, blocks in enumerate(STAGES[size], 1):
        width = 32 << stage
        for block in range(blocks):
            name, stride = f"layer{stage}_{block}", 2 if stage > 1 and not block else 1
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            shapes = bottleneck if size >= 50 else [(width, 3, stride), (width, 3, 1)]
            branch = parts.branch(x, name, shapes)
            if branch.shape != x.shape:
                x = parts.convolved(x, f"{name}_downsample_0", shapes[-1][0], 1, stride)
                x = parts.normalised(x, f"{name}_downsample_1")
            x = _relu(layers.Add()([branch, x]))
    return keras.Model(images, parts.head(x, classes, scales_features), name=f"resnet{size}")


def _relu(x: Any) -> Any:
    return layers.Activation("relu")(x)


class _Parts:
    def __init__(self, data_format: str, initializer: str | None = None, weight_decay: float = WEIGHT_DECAY) -> None:
        self._format, self._initializer = data_format, initializer
        # The square's gradient doubles it.
        self._decay = keras.regularizers.L2(weight_decay / 2) if weight_decay else None
        self._axis = 1 if data_format == "channels_first" else 3

    def scaled(self, images: Any, mean: Sequence[float], std: Sequence[float]) -> Any:
        moments = {"mean": [255 * value for value in mean], "variance": [(255 * value) ** 2 for value in std]}
        x = layers.Normalization(**moments, dtype="float32", name="scale")(images)
        return layers.Permute((3, 1, 2))(x) if self._axis == 1 else x

    def convolved(self, x: Any, name: str, width: int, kernel: int, stride: int = 1) -> Any:
        spread = math.sqrt(2 / (kernel * kernel * x.shape[self._axis]))
        if stride > 1 and kernel > 1:  # "same" would put all the padding on one side, unlike pretrained networks.
            x = layers.ZeroPadding2D(kernel // 2, self._format)(x)
        return layers.Conv2D(
            width,
            kernel,
            stride,
            "same" if stride == 1 else "valid",
            self._format,
            use_bias=False,
            kernel_initializer=self._initializer or keras.initializers.RandomNormal(0, spread),
            kernel_regularizer=self._decay,
            name=name,
        )(x)

    def normalised(self, x: Any, name: str, scale: str = "ones") -> Any:
        return layers.BatchNormalization(self._axis, 0.9, 1e-5, gamma_initializer=scale, name=name)(x)

    def branch(self, x: Any, name: str, shapes: Sequence[tuple[int, int, int]]) -> Any:
        """Its last scale starts at zero, so each block starts as the identity, as in Goyal et al. (2017)."""
        for number, shape in enumerate(shapes, 1):
            x = self.convolved(_relu(x) if number > 1 else x, f"{name}_conv{number}", *shape)
            x = self.normalised(x, f"{name}_bn{number}", "zeros" if number == len(shapes) else "ones")
        return x

    def halved_and_widened(self, x: Any) -> Any:
        added = x.shape[self._axis] // 2
        x = x[:, :, ::2, ::2] if self._axis == 1 else x[:, ::2, ::2]
        return keras.ops.pad(x, [(added, added) if axis == self._axis else (0, 0) for axis in range(4)])

    def head(self, x: Any, classes: int, scales_features: bool = False) -> Any:
        x = layers.GlobalAveragePooling2D(self._format)(x)
        if scales_features:
            x = layers.LayerNormalization(epsilon=1e-6, center=False, scale=False, dtype="float32")(x)
        start = keras.initializers.RandomNormal(0, 0.01)
        logits = layers.Dense(classes, kernel_initializer=start, kernel_regularizer=self._decay, name="fc")(x)
        return layers.Activation("softmax", dtype="float32", name="probabilities")(logits)

"""Tiny models of the kinds that need more than data parallelism, each compiled, and their batches."""

import keras
import numpy as np
from keras import layers

WORDS = 101


def language_model(name, length=8, rate=1e-2):
    """GPT-2, Llama or Mixtral with random weights, or one of KerasHub's presets."""
    from keras_hub import models

    if name == "gpt2":
        model = models.GPT2CausalLM(models.GPT2Backbone(WORDS, 2, 4, 24, 96, 0.1, length))
    elif name == "llama":
        model = models.Llama3CausalLM(models.Llama3Backbone(WORDS, 2, 4, 24, 50, 2, dropout=0.1))
    elif name == "mixtral":
        model = models.MixtralCausalLM(models.MixtralBackbone(WORDS, 2, 4, 24, 40, 2, 4, 2, sliding_window=6))
    else:
        model, rate = models.CausalLM.from_preset(name, preprocessor=None), 5e-5
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.AdamW(rate, epsilon=1e-4, global_clipnorm=1.0), loss, weighted_metrics=None)
    return model


def text(rows, length=8, seed=0):
    """Rows that end in padding, and count only some of their targets."""
    random = np.random.default_rng(seed)
    ids = random.integers(0, WORDS, (rows, length + 1), dtype="int32")
    mask = np.arange(length) < random.integers(length // 2, length + 1, (rows, 1))
    counted = mask & (random.random((rows, length)) < 0.7)
    return {"token_ids": ids[:, :-1], "padding_mask": mask.astype("int32")}, ids[:, 1:], counted.astype("float32")


def unet(normalization=lambda: layers.GroupNormalization(2)):
    """Its skip connections pass over every cut."""
    x = start = keras.Input((8, 8, 3))
    skips = []
    for width in (4, 8):
        skips.append(x := normalization()(layers.Conv2D(width, 3, padding="same", activation="gelu")(x)))
        x = layers.AveragePooling2D(2)(x)
    x = layers.Dropout(0.1)(layers.Conv2D(8, 3, padding="same", activation="gelu")(x))
    for width in (8, 4):
        x = layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()])
        x = normalization()(layers.Conv2D(width, 3, padding="same", activation="gelu")(x))
    model = keras.Model(start, layers.Conv2D(3, 1)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-2, epsilon=1e-4, global_clipnorm=1.0), loss, metrics=["accuracy"])
    return model


def pictures(rows, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((rows, 8, 8, 3), "float32"), random.integers(0, 3, (rows, 8, 8), dtype="int32"), None

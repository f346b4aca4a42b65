"""A small language model from Keras's own layers, whose sizes few device counts divide."""

import keras
import numpy as np
from keras import layers

WORDS, LENGTH, WIDTH = 53, 7, 16


def transformer(blocks=2, heads=4, dropout=0.1, loss=None):
    """Its loss is divided by the count of tokens, and its gradients are clipped together."""
    embedding, start = layers.ReversibleEmbedding(WORDS, WIDTH, name="words"), keras.Input((LENGTH,), dtype="int32")
    x = layers.Dropout(dropout)(embedding(start))
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, 4, dropout=dropout)(normed, normed, use_causal_mask=True)
        wide = layers.Dense(46, "gelu", name="wide" if _ == 0 else None)(layers.LayerNormalization()(x))
        x = x + layers.Dropout(dropout)(layers.Dense(WIDTH)(wide))
    model = keras.Model(start, embedding(layers.LayerNormalization()(x), reverse=True))
    loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.AdamW(0.01, epsilon=1e-4, global_clipnorm=0.5), loss)
    return model


def tokens(rows):
    """Inputs, targets, and which of those count."""
    random = np.random.default_rng(rows)
    x, y = random.integers(0, WORDS, (2, rows, LENGTH), dtype="int32")
    return x, y, (random.random((rows, LENGTH)) < 0.7).astype("float32")


def fitted(model, x, y, counted, **options):
    """Each step's running loss, and all state."""
    losses = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"])))
    model.fit(x, y, sample_weight=counted, shuffle=False, verbose=0, callbacks=[note], **options)
    return [losses, model.get_weights(), [np.asarray(variable) for variable in model.optimizer.variables]]

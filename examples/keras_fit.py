"""One program for any number of devices or workers. It prints the same figures on each.

python examples/keras_fit.py
instep launch --workers 3 examples/keras_fit.py
"""

import instep

import keras
import numpy as np

strategy = instep.create_strategy()
keras.utils.set_random_seed(0)

x = np.random.normal(size=(1001, 20)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("int32")

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((20,)),
            keras.layers.Dense(64, activation="tanh"),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(64, activation="tanh"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.2, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])

model.fit(x, y, batch_size=128, epochs=10, verbose=0)
loss, accuracy = model.evaluate(x, y, verbose=0)
if strategy.is_chief:
    print(f"loss {loss:.3f}, accuracy {accuracy:.3f}")

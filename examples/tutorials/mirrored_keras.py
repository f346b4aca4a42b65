"""Keras's fit on this machine's devices, with callbacks."""

from instep import tf

import bars

strategy = tf.distribute.MirroredStrategy()
train = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0)).shuffle(1000).batch(64)
test = tf.data.Dataset.from_tensor_slices(bars.scaled(200, seed=1)).batch(64)

with strategy.scope():
    model = tf.keras.Sequential(
        [
            tf.keras.Input((12, 12, 1)),
            tf.keras.layers.Conv2D(8, 3, activation="relu"),
            tf.keras.layers.Flatten(),
            tf.keras.layers.Dense(10),
        ]
    )
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])

callbacks = [
    tf.keras.callbacks.ModelCheckpoint("runs/mirrored/latest.weights.h5", save_weights_only=True),
    tf.keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch)),
]
model.fit(train, epochs=3, callbacks=callbacks, verbose=2)
print(f"accuracy {model.evaluate(test, verbose=0)[1]:.3f}")

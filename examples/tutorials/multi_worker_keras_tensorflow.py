"""Keras's fit on the workers of TF_CONFIG, with a backup to resume from."""

import bars
import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
train = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0)).shuffle(1000).repeat().batch(64)
test = tf.data.Dataset.from_tensor_slices(bars.scaled(192, seed=1)).batch(64)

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

backup = tf.keras.callbacks.BackupAndRestore("runs/multi-worker")
model.fit(train, epochs=3, steps_per_epoch=15, callbacks=[backup], verbose=2)
print(f"accuracy {model.evaluate(test, verbose=0)[1]:.3f}")

"""Save a model under one strategy, go on under another, and use it under none."""

from instep import tf

import bars

train = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0)).shuffle(1000).batch(64)
images, labels = bars.scaled(200, seed=1)

with tf.distribute.MirroredStrategy().scope():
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
model.fit(train, epochs=2, verbose=2)
model.save("bars.keras")

with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
    restored = tf.keras.models.load_model("bars.keras")
restored.fit(train, verbose=2)
restored.save("bars.keras")

plain = tf.keras.models.load_model("bars.keras")
print(f"accuracy {(plain.predict(images, verbose=0).argmax(1) == labels).mean():.3f}")

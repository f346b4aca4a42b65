"""Keras's fit, asynchronously, on the workers and the parameter servers of TF_CONFIG."""

import bars
import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type in ("worker", "ps"):
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id).join()
partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(16 << 10, max_shards=2)
strategy = tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=partitioner)
train = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0)).shuffle(1000).repeat().batch(64)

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
history = model.fit(train, epochs=3, steps_per_epoch=20, verbose=2)
print(f"accuracy {history.history['accuracy'][-1]:.3f}")

"""Three ways to give replicas their input: global batches, an input function, and a value for each."""

from instep import tf

import bars

strategy = tf.distribute.MirroredStrategy()


def own_batches(context):
    rows = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0))
    rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
    return rows.shuffle(1000).repeat().batch(context.get_per_replica_batch_size(48))


numbers = strategy.experimental_distribute_dataset(tf.data.Dataset.range(10).batch(4))
for batch in numbers:
    print("a global batch:", *map(int, strategy.gather(batch, axis=0)))

iterator = iter(numbers)
while (optional := iterator.get_next_as_optional()).has_value():
    print("its sum:", int(strategy.reduce("SUM", optional.get_value(), axis=0)))

ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
print("the replicas:", *map(int, strategy.experimental_local_results(ids)))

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
history = model.fit(strategy.distribute_datasets_from_function(own_batches), epochs=3, steps_per_epoch=20, verbose=0)
print(f"accuracy {history.history['accuracy'][-1]:.3f}")

"""A loop of one's own on the workers of TF_CONFIG, which goes on from its latest checkpoint."""

import instep
from instep import tf

import bars

strategy = tf.distribute.MultiWorkerMirroredStrategy()


def own_batches(context):
    rows = tf.data.Dataset.from_tensor_slices(bars.scaled(1000, seed=0))
    rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
    return rows.shuffle(1000).repeat().batch(context.get_per_replica_batch_size(48))


with strategy.scope():
    model = tf.keras.Sequential(
        [
            tf.keras.Input((12, 12, 1)),
            tf.keras.layers.Conv2D(8, 3, activation="relu"),
            tf.keras.layers.Flatten(),
            tf.keras.layers.Dense(10),
        ]
    )
    optimizer = tf.keras.optimizers.Adam(0.01)
    per_row = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="none")
    accuracy = tf.keras.metrics.SparseCategoricalAccuracy()


def loss_fn(images, labels):
    logits = model(images, training=True)
    accuracy.update_state(labels, logits)
    return tf.nn.compute_average_loss(per_row(labels, logits))


def replica_step(images, labels):
    loss, grads = instep.value_and_grad(loss_fn, model.trainable_variables)(images, labels)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    return loss


@tf.function
def train_step(batch):
    return strategy.reduce(tf.distribute.ReduceOp.SUM, strategy.run(replica_step, args=batch), axis=None)


batches = iter(strategy.distribute_datasets_from_function(own_batches))
epoch = tf.Variable(0, trainable=False)
manager = instep.Checkpoint("runs/loop", keep=1, model=model, optimizer=optimizer, epoch=epoch, batches=batches)
manager.restore()
while int(epoch) < 3:
    accuracy.reset_state()
    for _ in range(20):
        train_step(next(batches))
    print(f"accuracy {float(accuracy.result()):.3f}")
    epoch.assign_add(1)
    manager.save(int(epoch))

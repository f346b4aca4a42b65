"""A training loop of one's own, on this machine's devices."""

import instep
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


@tf.function
def test_step(batch):
    strategy.run(lambda images, labels: accuracy.update_state(labels, model(images)), args=batch)


for epoch in range(3):
    losses = [float(train_step(batch)) for batch in strategy.experimental_distribute_dataset(train)]
    print(f"epoch {epoch + 1}: loss {sum(losses) / len(losses):.3f}")
accuracy.reset_state()
for batch in strategy.experimental_distribute_dataset(test):
    test_step(batch)
print(f"accuracy {float(accuracy.result()):.3f}")

"""A compiled training loop for any number of devices or workers. It prints the same figures on each.

python examples/custom_loop.py
instep launch --workers 3 examples/custom_loop.py
"""

import instep

import keras
import numpy as np

strategy = instep.create_strategy()
keras.utils.set_random_seed(0)

x = np.random.normal(size=(1001, 20)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("int32")
batches = strategy.distribute_dataset(instep.data.Dataset.from_tensor_slices((x, y)).shuffle(1001).batch(128))

with strategy.scope():
    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, activation="gelu"), keras.layers.Dense(2)])
    optimizer = keras.optimizers.SGD(0.2, momentum=0.9)
    accuracy = keras.metrics.SparseCategoricalAccuracy()


def loss_fn(x, y):
    logits = model(x, training=True)
    accuracy.update_state(y, logits)
    return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True).mean()


@instep.function
def step(x, y):
    loss, grads = instep.value_and_grad(loss_fn, model.trainable_variables)(x, y)
    optimizer.apply(grads, model.trainable_variables)
    return loss


for _ in range(10):
    accuracy.reset_state()
    for batch in batches:
        loss = step(*batch)
if strategy.is_chief:
    print(f"loss {loss:.3f}, accuracy {accuracy.result():.3f}")

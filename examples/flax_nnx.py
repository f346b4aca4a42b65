"""A Flax NNX model with batch normalisation and dropout, sharded over the devices. Run it again, and it resumes.

python examples/flax_nnx.py
instep launch --workers 3 examples/flax_nnx.py
"""

import instep

import numpy as np
import optax
from flax import nnx

strategy = instep.create_strategy(shard="optimizer")

x = np.random.default_rng(0).normal(size=(1001, 12)).astype("float32")
rows = instep.data.Dataset.from_tensor_slices((x, (x[:, 0] * x[:, 1] > 0).astype("int32")))
batches = strategy.distribute_dataset(rows.shuffle(1001, seed=0).batch(128))

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(12, 48, rngs=rngs),
    nnx.BatchNorm(48, rngs=rngs),
    nnx.gelu,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(48, 2, rngs=rngs),
)
optimizer = nnx.Optimizer(model, optax.sgd(0.2, momentum=0.9), wrt=nnx.Param)


@instep.function
def step(model, optimizer, x, y):
    def loss_fn(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return model, optimizer, loss


with instep.Checkpoint("nnx-run", model=model, optimizer=optimizer, data=batches, loss=0.0) as checkpoint:
    for epoch in range(checkpoint.restore() or 0, 10):
        for x, y in batches:
            model, optimizer, loss = step(model, optimizer, x, y)
        checkpoint.save(epoch + 1, model=model, optimizer=optimizer, loss=loss)
if strategy.is_chief:
    print(f"loss {checkpoint.loss:.3f}")

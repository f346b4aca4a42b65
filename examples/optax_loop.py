"""Plain JAX: a dict of parameters and an Optax optimizer, sharded over the devices. Run it again, and it resumes.

python examples/optax_loop.py
instep launch --workers 3 examples/optax_loop.py
"""

import instep

import jax
import numpy as np
import optax

strategy = instep.create_strategy(shard="parameters")

x = np.random.default_rng(0).normal(size=(1001, 12)).astype("float32")
rows = instep.data.Dataset.from_tensor_slices((x, x[:, :1] * x[:, 1:2]))
batches = strategy.distribute_dataset(rows.shuffle(1001, seed=0).batch(128))

first, second = jax.random.split(jax.random.key(0))
params = {"hidden": 0.3 * jax.random.normal(first, (12, 48)), "output": 0.1 * jax.random.normal(second, (48, 1))}
optimizer = optax.adam(0.01)


def loss_fn(params, x, y):
    return optax.squared_error(jax.nn.gelu(x @ params["hidden"]) @ params["output"], y).mean()


@instep.function
def step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


with instep.Checkpoint("optax-run", params=params, state=optimizer.init(params), data=batches, loss=0.0) as checkpoint:
    done = checkpoint.restore() or 0
    params, state = checkpoint.params, checkpoint.state
    for epoch in range(done, 10):
        for x, y in batches:
            params, state, loss = step(params, state, x, y)
        checkpoint.save(epoch + 1, params=params, state=state, loss=loss)
if strategy.is_chief:
    print(f"loss {checkpoint.loss:.3f}")

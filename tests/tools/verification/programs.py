"""Right programs, and edits that each plant one mistake in them."""

START = """
import instep
import jax
import jax.numpy as jnp
import keras
import numpy as np
from instep.data import Dataset
from keras import layers

strategy = instep.create_strategy()
N, BATCH = strategy.num_replicas_in_sync, 24
generator = np.random.default_rng(0)
x = generator.normal(size=(120, 5)).astype("float32")
y = (x[:, :2] * x[:, 2:4]).astype("float32")
rows = Dataset.from_tensor_slices((x, y))


def own_rows(context):
    own = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
    return own.shuffle(120).batch(context.get_per_replica_batch_size(BATCH))


with strategy.scope():
    hidden = [layers.Dense(8, "tanh", kernel_regularizer=keras.regularizers.L2(0.001))]
    model = keras.Sequential([keras.Input((5,)), *hidden, layers.Dense(2)])
    optimizer = keras.optimizers.Adam(0.01)
    error = keras.metrics.Mean(name="error")
"""
LOOP = (
    START
    + """
batches = strategy.distribute_dataset(rows.shuffle(120).batch(BATCH))


def loss_fn(x, y):
    losses = keras.losses.mean_squared_error(y, model(x, training=True))
    error.update_state(losses)
    return instep.compute_average_loss(losses) + instep.scale_regularization_loss(model.losses)


def replica_step(x, y):
    context = instep.get_replica_context()
    loss, grads = instep.value_and_grad(loss_fn, model.trainable_variables)(x, y)
    optimizer.apply(grads, model.trainable_variables)
    return loss


@instep.function
def step(batch):
    return strategy.reduce("sum", strategy.run(replica_step, args=batch), axis=None)


def errors(x, y):
    return jnp.abs(model(x) - y).sum(axis=1)


for epoch in range(2):
    for batch in batches:
        loss = step(batch)
for batch in strategy.distribute_dataset(rows.batch(BATCH)):
    score = strategy.reduce("mean", strategy.run(errors, args=batch), axis=0)
"""
)
FIT = (
    START
    + """
    model.compile(optimizer, "mse", metrics=["mae"])
model.fit(x, y, batch_size=BATCH, epochs=50, validation_data=(x, y))
"""
)
GLOBAL = (
    START
    + """

def loss_fn(x, y):
    losses = keras.losses.mean_squared_error(y, model(x, training=True))
    error.update_state(losses)
    return losses.mean() + sum(model.losses)


@instep.function
def step(x, y):
    loss, grads = instep.value_and_grad(loss_fn, model.trainable_variables)(x, y)
    optimizer.apply(grads, model.trainable_variables)
    return loss


for batch in strategy.distribute_dataset(rows.shuffle(120).batch(BATCH)):
    loss = step(*batch)
"""
)
PLAIN = START.partition("with strategy.scope")[0] + "import optax\n"
OPTAX = (
    PLAIN
    + """
params = {name: generator.normal(size=shape).astype("float32") for name, shape in {"v": (5, 12), "w": (12, 2)}.items()}
params["bias"] = jnp.zeros(())
optimizer = optax.adam(0.01)
state = optimizer.init(params)


def loss_fn(params, x, y):
    return jnp.square(jnp.tanh(x @ params["v"]) @ params["w"] + params["bias"] - y).mean()


@instep.function
def step(params, state, x, y):
    loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


batches, score = strategy.distribute_dataset(rows.shuffle(120).batch(BATCH)), instep.function(loss_fn)
for batch in batches:
    params, state, loss = step(params, state, *batch)
for batch in batches:
    print("loss", score(params, *batch))
"""
)
# The bias before the normalisation has a gradient of pure rounding, of which Adam makes whole steps.
NNX = (
    PLAIN
    + """from flax import nnx

rngs = nnx.Rngs(0)
hidden = [nnx.Linear(5, 12, rngs=rngs), nnx.BatchNorm(12, rngs=rngs), nnx.tanh, nnx.Dropout(0.3, rngs=rngs)]
model = nnx.Sequential(*hidden, nnx.Linear(12, 2, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)


@instep.function
def step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - y).mean())(model)
    optimizer.update(model, grads)
    return model, optimizer, loss


@instep.function
def score(model, x, y):
    return jnp.abs(model(x) - y).mean()


batches = strategy.distribute_dataset(rows.shuffle(120).batch(BATCH))
for batch in batches:
    model, optimizer, loss = step(model, optimizer, *batch)
model.eval()
for batch in batches:
    print("error", score(model, *batch))
"""
)

AVERAGE, PENALTY = "instep.compute_average_loss(losses)", "instep.scale_regularization_loss(model.losses)"
APPLY, GRADIENT = "    optimizer.apply(grads", "model.trainable_variables)(x, y)"
SHARD = "rows.shard(context.num_input_pipelines, context.input_pipeline_id)"
EAGER = {"@instep.function\n": ""}
OWN_GRADIENTS = {GRADIENT: "model.trainable_variables, reduce=False)(x, y)"}
FROM_FUNCTION = {"distribute_dataset(rows.shuffle(120).batch(BATCH))": "distribute_datasets_from_function(own_rows)"}
FIT_FROM_FUNCTION = {"x, y, batch_size=BATCH": "strategy.distribute_datasets_from_function(own_rows)"}
NOISY = {
    "*hidden,": "*hidden, layers.Dense(6), layers.BatchNormalization(), layers.Dropout(0.3), layers.GaussianNoise(0.1),"
}
BY_HAND = {
    "    for batch in batches:\n": """    for start in range(0, 120, BATCH):
        batch = strategy.distribute_values_from_function(
            lambda c: tuple(np.array_split(own[start : start + BATCH], N)[c.replica_id_in_sync_group] for own in (x, y))
        )
"""
}
ENDLESS = {
    "(120).batch(BATCH))": "(120).repeat().batch(BATCH))",
    "for epoch in range(2):\n    for batch in batches:\n        loss = step(batch)": (
        "iterator = iter(batches)\nfor _ in range(40):\n    loss = step(next(iterator))"
    ),
}
AUGMENTED = {
    "own.shuffle(120).": "own.shuffle(120).map(lambda x, y: (x + np.random.rand(), y)).repeat().",
    "epochs=50": "epochs=50, steps_per_epoch=5",
}
IN_PYTHON = {
    'reduce("sum", strategy.run(replica_step': "local_results(strategy.run(replica_step",
    "args=batch), axis=None)": "args=batch))",
    "        loss = step(batch)\n": """        start, loss = time.time(), step(batch)
        print(f"{N} replicas, loss {sum(loss):.4f}, rows per replica {BATCH / N}", time.time() - start)
""",
    "import jax\n": "import time\nimport jax\n",
}
FULL_BATCHES = {"(120).batch(BATCH))": "(120).take(110).batch(BATCH, drop_remainder=True))"}
FASTER, DIVIDED = {"dam(0.01)": "dam(0.01 * N)"}, {"- y).mean()": "- y).mean() / N"}
IN_RUN = {
    "@instep.function\ndef step(": "def replica_step(",
    "jax.value_and_grad(loss_fn)(params, x, y)": (
        'instep.get_replica_context().all_reduce("sum", jax.value_and_grad(share)(params, x, y))'
    ),
    "batches, score =": """share = lambda p, x, y: instep.compute_average_loss(jnp.full(len(x), loss_fn(p, x, y)))
step = instep.function(lambda *arguments: strategy.run(replica_step, arguments))
batches, score =""",
}


def sharded(what):
    return {"create_strategy()": f'create_strategy(shard="{what}")'}


def before_apply(line):
    return {APPLY: f"    {line}\n{APPLY}"}


def edited(program, *edits):
    for old, new in (pair for edit in edits for pair in edit.items()):
        assert program.count(old) == 1, old
        program = program.replace(old, new)
    return program


REPLICAS, WORKERS = ["--replicas", 3], ["--workers", 2]
# For each: the flags, the program, the quantity that differs first, and words of the cause and of the repair.
MISTAKES = {
    "a loss averaged per replica": (
        REPLICAS, edited(LOOP, {AVERAGE: "losses.mean()"}),
        "the loss", "averages the loss over its own rows", "compute_average_loss",
    ),
    "the same, eager and behind dropout": (
        REPLICAS, edited(LOOP, {AVERAGE: "losses.mean()"}, EAGER, NOISY),
        "the loss", "averages the loss over its own rows", "compute_average_loss",
    ),
    "a mean divided by the replicas": (
        REPLICAS, edited(LOOP, {AVERAGE: "losses.mean() / N"}),
        "2 + 1 + 1 rows, which the replicas do not divide: the loss", "short piece", "compute_average_loss",
    ),
    "means of losses and of gradients": (
        WORKERS,
        edited(LOOP, {AVERAGE: "losses.mean()", PENALTY: "sum(model.losses)", '"sum", s': '"mean", s'}, OWN_GRADIENTS,
               before_apply('grads = context.all_reduce("mean", grads)')),
        "do not divide: the loss", "short piece", "compute_average_loss",
    ),
    "a loss divided twice": (
        REPLICAS, edited(LOOP, {AVERAGE: f"{AVERAGE} / N"}), "the loss", "once too often", "Leave out that division",
    ),
    "a regulariser on each replica": (
        REPLICAS, edited(LOOP, {PENALTY: "sum(model.losses)"}, NOISY),
        "the loss", "regulariser is counted once for each", "scale_regularization_loss",
    ),
    "a tiny penalty of one's own": (
        REPLICAS, edited(LOOP, {PENALTY: "1e-5 * sum(jnp.sum(w.value**2) for w in model.trainable_variables)"}),
        "the ", "regulariser is counted once for each", "scale_regularization_loss",
    ),
    "gradients summed twice": (
        REPLICAS, edited(LOOP, before_apply('grads = context.all_reduce("sum", grads)')),
        "it stops", "reduced twice", "reduce=False",
    ),
    "the same, after clipping": (
        REPLICAS, edited(LOOP, before_apply('grads = context.all_reduce("sum", [jnp.clip(g, -9, 9) for g in grads])')),
        "it stops", "reduced twice", "reduce=False",
    ),
    "gradients never summed": (REPLICAS, edited(LOOP, OWN_GRADIENTS), "it stops", "never summed", "Leave reduce=False"),
    "gradients averaged": (
        REPLICAS, edited(LOOP, OWN_GRADIENTS, before_apply('grads = context.all_reduce("mean", grads)')),
        "the gradient of", "never summed", "Leave reduce=False",
    ),
    "gradients clipped on each replica": (
        REPLICAS,
        edited(LOOP, OWN_GRADIENTS,
               before_apply('grads = context.all_reduce("sum", [jnp.clip(g, -0.02, 0.02) for g in grads])')),
        "the gradient of", "clips", "clip what it returns",
    ),
    "a per-replica divisor": (
        REPLICAS, edited(LOOP, {AVERAGE: "instep.compute_average_loss(losses, global_batch_size=BATCH // N)"}),
        "the loss", "per-replica batch size is used as the global", "Leave global_batch_size out",
    ),
    "a per-replica batch in fit": (
        REPLICAS, edited(FIT, {"batch_size=BATCH": "batch_size=BATCH // N"}),
        "the batch", "per-replica batch size is used as the global", "Give the global batch size",
    ),
    "a global batch on each replica": (
        REPLICAS, edited(LOOP, FROM_FUNCTION, {"context.get_per_replica_batch_size(BATCH)": "BATCH"}),
        "the batch", "global batch size is used as the per-replica", "get_per_replica_batch_size",
    ),
    "workers that do not shard": (
        WORKERS, edited(FIT, FIT_FROM_FUNCTION, {SHARD: "rows"}), "the rows", "read the same rows", "dataset.shard(",
    ),
    "the same, without end": (
        WORKERS, edited(LOOP, FROM_FUNCTION, {SHARD: "rows", ".batch(context": ".repeat().batch(context"}),
        "the rows", "read the same rows", "dataset.shard(",
    ),
    "workers that shuffle and then shard": (
        WORKERS, edited(LOOP, FROM_FUNCTION, {"rows.shard(": "rows.shuffle(120, context.input_pipeline_id).shard("}),
        "the rows", "read the same rows", "before any shuffle",
    ),
    "workers that shard by replicas": (
        WORKERS, edited(LOOP, FROM_FUNCTION, {"shard(context.num_input_pipelines": "shard(2 * N - 1"}),
        "the rows", "drop some rows", "shard once",
    ),
    "workers with a shard each for distribute_dataset": (
        WORKERS, edited(LOOP, {"(rows.shuffle(120)": "(rows.shard(N, strategy.cluster_resolver.task_id or 0)"}),
        "it stops", "give different data", "distribute_datasets_from_function",
    ),
    "a whole batch on each replica": (
        REPLICAS, edited(LOOP, BY_HAND, {", N)[c.replica_id_in_sync_group]": ", 1)[0]"}),
        "the rows", "read the same rows", "distribute_dataset",
    ),
    "a metric of each piece's mean": (
        REPLICAS, edited(LOOP, {"update_state(losses)": "update_state(losses.mean())"}),
        "do not divide: the metric error", "unequal pieces", "one value for each row",
    ),
    "a mean of means in evaluation": (
        REPLICAS, edited(LOOP, {".sum(axis=1)": ".sum(axis=1).mean()", "axis=0)": "axis=None)"}),
        "do not divide: the result", "unequal pieces", "axis=0",
    ),
    "a mean of scaled losses": (
        REPLICAS, edited(LOOP, {'"sum", s': '"mean", s'}), "the result", "shares of a total", 'reduce("sum"',
    ),
    "a loss that compares rows": (
        REPLICAS, edited(LOOP, {"squared_error(y, ": "squared_error(y - y.mean(axis=0), "}),
        "the loss", "compare rows with each other", "all_gather",
    ),
    "a learning rate for each count": (
        REPLICAS, edited(FIT, {"Adam(0.01)": "Adam(0.01 * N)"}), "the learning rate", "learning rate", "Use the same",
    ),
    "a mean of means after many steps of an endless dataset": (
        REPLICAS, edited(LOOP, ENDLESS, {"sum(axis=1)": "sum(axis=1).mean()", "axis=0)": "axis=None)"}),
        "the result", "unequal pieces", "axis=0",
    ),
    "workers that augment and repeat the same rows": (
        WORKERS, edited(FIT, FIT_FROM_FUNCTION, AUGMENTED, {SHARD: "rows"}),
        "the rows", "read the same rows", "shard",
    ),
    "an epoch that shrinks with the replicas": (
        REPLICAS,
        edited(FIT, {"x, y, batch_size=BATCH": "rows.repeat().batch(BATCH), steps_per_epoch=120 // (BATCH * N)"}),
        "steps_per_epoch", "length of an epoch", "global batch size",
    ),
    "fewer epochs on more replicas": (
        REPLICAS, edited(FIT, {"epochs=50": "epochs=60 // N"}), "epochs", "number of steps or epochs", "Use the same",
    ),
    "fewer steps on more replicas": (
        REPLICAS, edited(LOOP, ENDLESS, {"range(40)": "range(30 // N)"}),
        "the number of steps", "number of steps or epochs", "Use the same",
    ),
    "a schedule that ends sooner": (
        REPLICAS,
        edited(FIT, {"Adam(0.01)": "Adam(keras.optimizers.schedules.PiecewiseConstantDecay([90 // N], [0.01, 0]))"}),
        "boundaries", "setting of the optimizer", "Use the same",
    ),
    "one replica's loss is printed": (
        REPLICAS, edited(LOOP, IN_PYTHON, {"sum(loss)": "loss[0]"}),
        "what it prints", "one replica's", "strategy.reduce",
    ),
    "one worker's losses are printed": (
        WORKERS, edited(LOOP, IN_PYTHON), "what it prints", "one worker's part", "strategy.reduce",
    ),
    "one key for all replicas": (
        REPLICAS,
        edited(LOOP, {"    context =": "    x += jax.random.normal(jax.random.key(0), x.shape)\n    context ="}),
        "the loss", "from one key", "keras.random",
    ),
    "a mean of a last batch that leaves a replica empty": (
        REPLICAS,
        edited(LOOP, {"distribute_dataset(rows.batch(BATCH))": "distribute_dataset(rows.take(97).batch(BATCH))",
                      "jnp.abs(model(x) - y).sum(axis=1)": "jnp.abs(model(x) - y).mean() * len(x)",
                      '"mean", strategy.run(errors, args=batch), axis=0': '"sum", strategy.run(errors, args=batch)'}),
        "the result", "NaN or infinity", "Sum over the rows",
    ),
    "workers that scale by their own shard": (
        WORKERS,
        edited(LOOP, FROM_FUNCTION, {"own.shuffle(120).": "own.map(lambda a, b: (a / scale, b)).shuffle(120).",
                                     "    return own.": "    scale = np.std([a for a, _ in own])\n    return own."}),
        "the rows", "statistics", "shard last",
    ),
    "a rate that grows with the replicas in late epochs": (
        REPLICAS,
        edited(FIT, {"epochs=50": "epochs=9, callbacks=[keras.callbacks.LearningRateScheduler("
                                  "lambda epoch: 0.01 * (N if epoch == 6 else 1))]"}),
        "the learning rate", "learning rate", "Use the same",
    ),
    "a wrong term that begins after a warm-up": (
        REPLICAS, edited(LOOP, {AVERAGE: f"{AVERAGE} + (optimizer.iterations > 6) * losses.mean()"}),
        "the loss", "rows", "compute_average_loss",
    ),
    "workers that cut their labels in another way": (
        WORKERS,
        edited(LOOP, FROM_FUNCTION, {SHARD: "Dataset.from_tensor_slices((x[context.input_pipeline_id :: N], "
                                            "np.split(y, N)[context.input_pipeline_id]))"}),
        "the rows", "statistics", "inputs and labels in one dataset",
    ),
    "a loss of the global batch divided by the replicas": (
        REPLICAS, edited(GLOBAL, {"return losses.mean() + sum(model.losses)": "return losses.mean() / N"}),
        "the loss", "once too often", "Leave out that division",
    ),
    "gradients of the global batch times the replicas": (
        REPLICAS, edited(GLOBAL, before_apply("grads = [own * N for own in grads]")),
        "the gradient of", "on the global batch", "Leave num_replicas_in_sync out",
    ),
    "optax with a learning rate for each count": (
        REPLICAS, edited(OPTAX, FASTER), "the update of args[0]", "learning rate", "Use the same",
    ),
    "optax without state, and such a rate": (
        REPLICAS, edited(OPTAX, {"adam(0.01)": "sgd(0.1 * N)"}),
        "the update of args[0]", "learning rate", "Leave num_replicas_in_sync out",
    ),
    "optax with a divided loss, sharded on workers": (
        WORKERS, edited(OPTAX, DIVIDED, sharded("optimizer")),
        "the optimizer's state of args[0]", "its loss", "Leave num_replicas_in_sync out",
    ),
    "nnx with a divided loss": (
        REPLICAS, edited(NNX, {"mean())(model)": "mean() / N)(model)"}),
        "the optimizer's state of args[0]", "its loss", "Leave num_replicas_in_sync out",
    ),
    "nnx with a learning rate for each count, sharded": (
        REPLICAS, edited(NNX, FASTER, sharded("parameters")), "the update of args[0]", "learning rate", "Use the same",
    ),
    "a check that fails only when it is spread": (
        REPLICAS, LOOP + "assert optimizer.iterations * N == 10", "it stops", "fails only when", "Repair that error",
    ),
}  # fmt: skip

RIGHT = {
    "a loop with dropout": (REPLICAS, edited(LOOP, NOISY)),
    "an eager loop with dropout on workers": (WORKERS, edited(LOOP, NOISY, EAGER, FROM_FUNCTION)),
    "a compiled one": (WORKERS, edited(LOOP, NOISY, FROM_FUNCTION)),
    "a loop that sums its own gradients": (
        REPLICAS, edited(LOOP, OWN_GRADIENTS, before_apply('grads = context.all_reduce("sum", grads)')),
    ),
    "pieces cut by hand": (REPLICAS, edited(LOOP, BY_HAND)),
    "sharded state": (WORKERS, edited(LOOP, sharded("parameters"))),
    "central storage": (REPLICAS, edited(LOOP, {"create_strategy()": "CentralStorageStrategy()"})),
    "a mesh": (
        REPLICAS, edited(LOOP, {"create_strategy()": 'MeshStrategy(instep.dtensor.create_mesh({"batch": -1}))'}),
    ),
    "several steps in a call": (
        REPLICAS,
        edited(LOOP, {"@instep.function": "@instep.function(steps=2)",
                      "for batch in batches:\n        loss = step(batch)": "step(iter(batches))"}),
    ),
    "an endless dataset": (REPLICAS, edited(LOOP, NOISY, ENDLESS)),
    "parts that are added up in Python": (REPLICAS, edited(LOOP, IN_PYTHON)),
    "a mean of full batches": (REPLICAS, edited(LOOP, FULL_BATCHES, {AVERAGE: "losses.mean() / N"})),
    "means of losses and of gradients of full batches": (
        REPLICAS,
        edited(LOOP, FULL_BATCHES, OWN_GRADIENTS, before_apply('grads = context.all_reduce("mean", grads)'),
               {AVERAGE: "instep.compute_average_loss(losses, global_batch_size=BATCH // N)",
                PENALTY: "sum(model.losses)", '"sum", s': '"mean", s'}),
    ),
    "a mean of shares that Python multiplies": (
        REPLICAS, edited(LOOP, {'"sum", s': '"mean", s'}) + "print('loss', loss * N)",
    ),
    "its rows of one draw": (
        REPLICAS,
        edited(LOOP, FULL_BATCHES, {"    loss, grads =":
                      "    noise = jax.random.normal(jax.random.key(0), (BATCH, 5))\n"
                      "    x += noise.reshape(N, -1, 5)[context.replica_id_in_sync_group]\n    loss, grads ="}),
    ),
    "a loop that reaches its minimum": (
        REPLICAS,
        edited(LOOP, {"x[:, :2] * x[:, 2:4]": "x[:, :2] - x[:, 2:4]", "*hidden, ": "", "Adam(0.01)": "SGD(0.3)",
                      "range(2)": "range(30)"}),
    ),
    "a check of the whole training": (REPLICAS, LOOP + "assert optimizer.iterations == 10"),
    "a key of each replica's own": (
        REPLICAS,
        edited(LOOP, {"    loss, grads =": "    key = jax.random.fold_in(jax.random.key(0), "
                      "context.replica_id_in_sync_group)\n    x *= jax.random.bernoulli(key, 0.8, x.shape)\n"
                      "    loss, grads ="}),
    ),
    "workers that repeat and then shard": (
        WORKERS, edited(FIT, FIT_FROM_FUNCTION, AUGMENTED, {"rows.shard(": "rows.repeat().shard("}),
    ),
    "full batches alone": (REPLICAS, edited(LOOP, {"model(x, t": "model(x.reshape(BATCH // N, 5), t"})),
    "fit with gradients in bfloat16": (
        REPLICAS, edited(FIT, {"create_strategy()": 'create_strategy(gradient_dtype="bfloat16")'}),
    ),
    "fit with statistics per replica": (
        REPLICAS, edited(FIT, NOISY, {"create_strategy()": 'create_strategy(batch_statistics="replica")'}),
    ),
    "a loop with them": (
        REPLICAS, edited(LOOP, NOISY, {"create_strategy()": 'create_strategy(batch_statistics="replica")'}),
    ),
    "fit on workers' own rows": (WORKERS, edited(FIT, NOISY, FIT_FROM_FUNCTION)),
    "a step on the global batch": (REPLICAS, edited(GLOBAL, NOISY)),
    "a step on the global batch, sharded on workers": (WORKERS, edited(GLOBAL, NOISY, sharded("optimizer"))),
    "optax": (REPLICAS, OPTAX),
    "optax with a sharded optimizer": (REPLICAS, edited(OPTAX, sharded("optimizer"))),
    "optax with sharded parameters on workers": (WORKERS, edited(OPTAX, sharded("parameters"))),
    "optax inside run": (REPLICAS, edited(OPTAX, IN_RUN)),
    "nnx": (REPLICAS, NNX),
    "nnx for many steps": (
        REPLICAS,
        edited(NNX, {"for batch in batches:\n    model,": "for batch in list(batches) * 13:\n    model,"}),
    ),
    "nnx with sharded parameters on workers": (WORKERS, edited(NNX, sharded("parameters"))),
    "fit in half precision": (
        WORKERS, edited(FIT, {"N, BATCH =": 'keras.config.set_dtype_policy("mixed_float16")\nN, BATCH ='}),
    ),
}  # fmt: skip

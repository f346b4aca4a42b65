"""Plain JAX programs, whose state is pytrees, against the same code under `jax.jit` on whole batches."""

import instep
from engine.parts import collectives, compiled_programs, on
from instep import dtensor, testing
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import in_batches, normal
from state.parts import grid, piece_shapes

optax = pytest.importorskip("optax")

BATCHES = in_batches(7, normal(21, 4), normal(21, 2))
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.01), optax.clip_by_global_norm(1.0), optax.adam(0.05))


def start():
    params = {"w1": jnp.asarray(normal(4, 12)), "b1": jnp.zeros(12), "w2": jnp.asarray(normal(12, 2))}
    return params, OPTIMIZER.init(params)


def errors(params, x, y):
    return ((jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] - y) ** 2).sum(1)


def updated(params, state, grads):
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def step(params, state, x, y):
    loss, grads = jax.value_and_grad(lambda own: errors(own, x, y).mean())(params)
    return *updated(params, state, grads), loss


def train(step, batches, state):
    losses = []
    for batch in batches:
        *state, loss = step(*state, *batch)
        losses.append(loss)
    return state, losses


def assert_trained(found, batches=BATCHES):
    assert_same(jax.tree.leaves(found), jax.tree.leaves(train(jax.jit(step), batches, start())))


@pytest.mark.parametrize(
    ("shard", "weight", "moment", "kinds"),
    [
        ("none", (4, 12), (4, 12), ["all-reduce"]),
        ("optimizer", (4, 12), (1, 12), ["all-gather", "all-reduce", "reduce-scatter"]),
        ("parameters", (1, 12), (1, 12), ["all-gather", "all-reduce", "reduce-scatter"]),
    ],
)
def test_optax_trains_with_its_state_sharded(monkeypatch, shard, weight, moment, kinds):
    programs, strategy, compiled = compiled_programs(monkeypatch), mirrored(4, shard=shard), instep.function(step)
    (params, state), losses = train(compiled, strategy.distribute_dataset(BATCHES), start())
    assert_trained(((params, state), losses))
    assert (piece_shapes(params["w1"]), piece_shapes(state[2][0].nu["w1"])) == ({weight}, {moment})
    assert (compiled.trace_count, sorted(set(collectives(programs[-1])))) == (1, kinds)
    scores = instep.function(errors)(params, *next(iter(strategy.distribute_dataset(BATCHES))))
    assert_same(scores, errors(jax.device_get(params), *BATCHES[0]))


def test_optax_takes_the_layouts_that_tensor_finds_and_runs_in_slices():
    strategy = mirrored(4, shard="optimizer", tensor=2, micro_batch=1, remat=True)
    (params, state), losses = train(instep.function(step), strategy.distribute_dataset(BATCHES), start())
    assert_trained(((params, state), losses))
    assert [piece_shapes(own) for own in (params["w1"], params["w2"], state[2][0].nu["w1"])] == [
        {(4, 6)},
        {(6, 2)},
        {(2, 6)},
    ]


def test_one_replica_takes_the_options_too(monkeypatch):
    programs, strategy = compiled_programs(monkeypatch), mirrored(2, tensor=2, micro_batch=2)
    (params, state), losses = train(instep.function(step), strategy.distribute_dataset(BATCHES), start())
    assert_trained(((params, state), losses))
    assert piece_shapes(params["w1"]) == {(4, 6)}
    assert " while(" in programs[0].as_text()


@testing.generate(testing.combine(strategy=[named.one_device, named.central_storage, named.multi_worker_2x1]))
def test_optax_trains_on_each_kind_of_strategy(strategy):
    assert_trained(train(instep.function(step), strategy.distribute_dataset(BATCHES), start()))


def test_state_keeps_its_layout_on_a_mesh():
    mesh = grid(batch=2, model=2)
    params = start()[0]
    params["w1"] = dtensor.relayout(params["w1"], dtensor.Layout([dtensor.UNSHARDED, "model"], mesh))
    batches = instep.MeshStrategy(mesh).distribute_dataset(BATCHES)
    found = train(instep.function(step), batches, (params, OPTIMIZER.init(params)))
    assert_trained(found)
    assert piece_shapes(found[0][0]["w1"]) == piece_shapes(found[0][1][2][0].mu["w1"]) == {(4, 6)}


@testing.generate(testing.combine(strategy=[named.multi_worker_2x1]))
def test_workers_resume_sharded_pytrees_and_refuse_unequal_ones(strategy, tmp_path):
    strategy, compiled = instep.create_strategy(shard="parameters"), instep.function(step)
    (params, state), losses = train(compiled, strategy.distribute_dataset(BATCHES[:2]), start())
    with instep.Checkpoint(tmp_path, params=params, state=state) as checkpoint:
        checkpoint.save(2)
    with instep.Checkpoint(tmp_path, **dict(zip(("params", "state"), start(), strict=True))) as checkpoint:
        assert checkpoint.restore() == 2
    last, more = train(compiled, strategy.distribute_dataset(BATCHES[2:]), (checkpoint.params, checkpoint.state))
    assert_trained((last, losses + more))
    params, state = start()
    params["b1"] += strategy.cluster_resolver.task_id
    with pytest.raises(ValueError, match="differs between the workers"):
        train(compiled, strategy.distribute_dataset(BATCHES), (params, state))


@on(named.mirrored_3, named.multi_worker_2x1)
def test_state_that_is_the_same_on_all_replicas_leaves_run_as_one(strategy, mode):
    def replica_step(params, state, x, y):
        loss, grads = jax.value_and_grad(lambda own: errors(own, x, y).sum() / 7)(params)
        grads = instep.get_replica_context().all_reduce("sum", grads)
        return *updated(params, state, grads), loss, jnp.asarray(len(x))

    @mode
    def outer(*arguments):
        params, state, loss, rows = strategy.run(replica_step, arguments)
        return params, state, strategy.reduce("sum", loss, None) * strategy.reduce("sum", rows, None) / 7

    assert_trained(train(outer, strategy.distribute_dataset(BATCHES), start()))


@on(named.mirrored_3, named.multi_worker_2x1)
def test_summed_gradients_leave_run_as_one(strategy, mode):
    with strategy.scope():
        weight, optimizer = instep.Variable(np.ones(4, "float32")), keras.optimizers.SGD(1.0)

    def gradient(x):
        return instep.value_and_grad(lambda: instep.compute_average_loss(x @ weight), [weight])()[1]

    @mode
    def outer(x):
        grads = strategy.run(gradient, (x,))
        optimizer.apply(grads, [weight])
        return grads[0]

    x = BATCHES[0][0]
    found = outer(next(iter(strategy.distribute_dataset([x]))))
    assert_same([found, strategy.reduce("mean", found, None), weight.value], [x.mean(0), x.mean(0), 1 - x.mean(0)])
    with pytest.raises(ValueError, match="already summed"):
        strategy.reduce("sum", found, None)


@on(named.mirrored_2)
def test_a_value_that_left_as_one_still_counts_for_each_replica(strategy, mode):
    def double(x):
        return instep.get_replica_context().all_reduce("sum", x)

    value = mode(lambda x: strategy.run(double, (x,)))(np.ones(1, "float32"))
    assert (value.tolist(), strategy.reduce("sum", value, None).tolist()) == ([2], [4])
    assert instep.function(lambda own: strategy.gather(own, 0))(value).tolist() == [2, 2]
    assert (strategy.gather(value, 0).tolist(), len(strategy.local_results(value))) == ([2, 2], 2)


@pytest.mark.parametrize("batches", [BATCHES, [BATCHES[0], in_batches(3, *BATCHES[0])[0]]])
def test_several_steps_on_the_same_state_are_refused(batches):
    several = instep.function(lambda params, state, batch: step(params, state, *batch), steps=2)
    for batch in (iter(mirrored(2).distribute_dataset(batches)), batches[0]):
        with pytest.raises(ValueError, match="all but the last would be lost"):
            several(*start(), batch)


def test_a_checkpoint_refuses_state_that_training_has_left_behind():
    params, state = jax.device_get(start())
    base, compiled, batches = params["w1"] + 1, instep.function(step), mirrored(2).distribute_dataset(BATCHES)
    instep.function(lambda base, factor: base + factor @ factor.T @ base)(base, normal(4, 1))
    with instep.Checkpoint("run", params=params, base=base, best=None) as checkpoint:
        for number in (1, 2):
            checkpoint.best = params
            (params, state), _ = train(compiled, batches, (params, state))
            with pytest.raises(ValueError, match=r"checkpoint.save\(step, params=params\)"):
                checkpoint.save(number)
            checkpoint.save(number, params=params)
    assert checkpoint.steps == [1, 2]


def test_a_train_state_is_traced_once_and_resumes_with_its_static_fields():
    train_state, struct = (pytest.importorskip(f"flax.{name}") for name in ("training.train_state", "struct"))

    class State(train_state.TrainState):
        epoch: int = struct.field(pytree_node=False, default=0)

    @instep.function
    def state_step(own, x, y):
        loss, grads = jax.value_and_grad(lambda params: own.apply_fn(params, x, y).mean())(own.params)
        return own.apply_gradients(grads=grads), loss

    def make():
        return State.create(apply_fn=errors, params=start()[0], tx=OPTIMIZER)

    (state,), losses = train(state_step, mirrored(2, shard="optimizer").distribute_dataset(BATCHES), [make()])
    with instep.Checkpoint("run", state=state.replace(epoch=5)) as checkpoint:
        checkpoint.save(1)
    checkpoint = instep.Checkpoint("run", state=make())
    assert (checkpoint.restore(), checkpoint.state.epoch, checkpoint.state.step, state_step.trace_count) == (1, 5, 3, 1)
    assert_trained(((checkpoint.state.params, checkpoint.state.opt_state), losses))


def test_tied_weights_are_refused_and_their_split_state_trains():
    nnx = pytest.importorskip("flax.nnx")
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    model, (x,) = nnx.Sequential(layer, layer), mirrored(2).distribute_dataset([BATCHES[0][0]])
    with pytest.raises(ValueError, match=r"in two places.*nnx\.split"):
        instep.function(lambda own, x: jax.tree.map(jnp.subtract, own, jax.grad(lambda m: m(x).sum())(own)))(model, x)
    graph, state = nnx.split(model)
    gradient = jax.grad(lambda state, x: nnx.merge(graph, state)(x).sum())
    assert_same(jax.tree.leaves(instep.function(gradient)(state, x)), jax.tree.leaves(gradient(state, BATCHES[0][0])))


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_a_flax_model_trains_and_resumes_on_other_devices(shard):
    nnx = pytest.importorskip("flax.nnx")

    def make(width=12):
        rngs = nnx.Rngs(0)
        parts = nnx.Linear(4, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        model = nnx.Sequential(*parts, nnx.Linear(width, 2, rngs=rngs))
        return model, nnx.Optimizer(model, momentum, wrt=nnx.Param)

    def nnx_step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda own: jnp.mean((own(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return model, optimizer, loss

    def numbers(tree):
        return [leaf for leaf in jax.tree.leaves(tree) if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]

    momentum, strategy, compiled = optax.sgd(0.1, momentum=0.9), mirrored(4, shard=shard), instep.function(nnx_step)
    (model, optimizer), losses = train(compiled, strategy.distribute_dataset(BATCHES[:2]), make())
    assert compiled.trace_count == 1
    with instep.Checkpoint("run", model=model, optimizer=optimizer) as checkpoint:
        checkpoint.save(2)
    model, optimizer = make()
    assert instep.Checkpoint("run", model=model, optimizer=optimizer).restore() == 2
    last, more = train(compiled, mirrored(3, shard=shard).distribute_dataset(BATCHES[2:]), (model, optimizer))
    assert_same(numbers((last, losses + more)), numbers(train(jax.jit(nnx_step), BATCHES, make())))
    with pytest.raises(ValueError, match=r"saved with shape \(12,\), and has \(6,\)"):
        instep.Checkpoint("run", model=make(6)[0]).restore()
    layer, (x, _) = model.layers[0], next(iter(strategy.distribute_dataset(BATCHES)))
    assert_same(instep.function(nnx.remat(lambda own, x: own(x)))(layer, x), layer(BATCHES[0][0]))
    with pytest.raises(RuntimeError, match="changes its Sequential argument"):
        instep.function(lambda *own: nnx_step(*own)[2])(*make(), *next(iter(strategy.distribute_dataset(BATCHES))))

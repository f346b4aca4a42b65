"""Arrays and state that are sharded over real processes."""

import os
import random

import instep
from instep import dtensor, testing
from instep.testing import strategies as named
from state.parts import U, grid, layout, megatron, mlp, piece_shapes, rules, values
from state.test_mesh_strategy import check_a_loop

import h5py
import keras
import numpy as np
import pytest
from helpers import assert_same
from scenarios.parts import exercised, normal, table

TWO = testing.generate(testing.combine(strategy=named.multi_worker_2x1))
TWO_BY_TWO = testing.generate(testing.combine(strategy=named.multi_worker_2x2))


def rank(strategy):
    return strategy.cluster_resolver.task_id


def compiled(strategy):
    keras.utils.set_random_seed(1)
    with strategy.scope():
        model = mlp(3, 4, 2)
        model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


@TWO_BY_TWO
def test_a_mesh_spans_the_workers(strategy):
    mesh, own = grid(), rank(strategy)
    assert (mesh.size, mesh.local_device_ids(), dtensor.num_global_devices("CPU")) == (4, [2 * own, 2 * own + 1], 4)
    assert dtensor.Mesh.from_string(mesh.to_string()) == mesh
    array = dtensor.copy_to_mesh(values(2, 2) + own, layout("x", "y"))  # The chief's wins.
    assert [piece.item() for piece in dtensor.unpack(array)] == [2 * own, 2 * own + 1]
    assert_same(np.asarray(dtensor.relayout(array @ array, layout("y", U))), values(2, 2) @ values(2, 2))
    assert np.asarray(dtensor.pack([[own]] * 2, layout("x"))).tolist() == [0, 1]
    with pytest.raises(ValueError, match="pieces 0 and 2"):
        dtensor.pack([[own]] * 2, layout("y"))
    with rules(mesh, d1_kernel=("x", "y")).scope():
        model = mlp(2, 2)
    with pytest.raises(ValueError, match="needs a strategy"):
        model.predict(values(2, 2))
    assert_same(
        instep.distribute(model, instep.MeshStrategy(mesh, batch_dim="x")).predict(values(2, 2)), model(values(2, 2))
    )
    variable = dtensor.DVariable(array)
    instep.function(lambda x: variable.assign_add(x.T))(array)
    assert_same(variable.numpy(), values(2, 2) + values(2, 2).T)


@TWO
def test_unseeded_initializers_agree(strategy):
    random.seed(rank(strategy))
    array = dtensor.with_layout(keras.initializers.RandomNormal)()((512, 512), layout=layout("x", U, mesh=grid(x=2)))
    with instep.MultiWorkerMirroredStrategy(shard="parameters").scope():
        model = mlp(4, 4)
    random.seed(0)
    assert_same([array, model.get_weights()], [keras.initializers.RandomNormal()((512, 512)), mlp(4, 4).get_weights()])


@testing.generate(
    testing.combine(strategy=named.multi_worker_2x1, kind=["optimizer", "parameters", "mesh"], mode=testing.modes)
)
@pytest.mark.every_count(cases="multi_worker_2x1-kind=(optimizer|mesh|parameters)-eager")
def test_a_custom_loop_gives_the_numbers_of_one_device(strategy, kind, mode):
    own = megatron(grid(batch=1, model=2)) if kind == "mesh" else instep.MultiWorkerMirroredStrategy(shard=kind)
    check_a_loop(own, mode, {(3, 4) if kind == "optimizer" else (3, 2)})


@testing.generate(testing.combine(strategy=named.multi_worker_2x2, axes=[("batch", "model"), ("model", "batch")]))
def test_either_axis_of_a_mesh_may_cross_the_workers(strategy, axes):
    own = megatron(grid(**dict.fromkeys(axes, 2)))
    results = [exercised(compiled(each), *table(5), 5) for each in (own, instep.get_strategy())]
    assert_same(*results)
    check_a_loop(own, testing.compiled, {(3, 2)})
    if axes[0] == "model":
        with pytest.raises(ValueError, match="cannot each bring rows"):
            own.distribute_datasets_from_function(lambda _: [table(2)])


@testing.generate(testing.combine(strategy=named.multi_worker_2x1, shard=["optimizer", "parameters"]))
def test_the_chief_alone_gets_an_error_and_nothing_is_lost(strategy, shard, tmp_path):
    own = instep.MultiWorkerMirroredStrategy(shard=shard)
    model, stock, x = compiled(own), compiled(instep.get_strategy()), normal(2, 3)
    model.train_on_batch(*table(4))
    calls = [lambda: model.save(tmp_path / "alone.keras"), lambda: model.optimizer.variables[2].numpy()]
    if shard == "parameters":
        calls += [
            model.get_weights,
            lambda: model(x),
            lambda: model.predict(x),
            lambda: model.weights[1].assign(x[:, :2].ravel()),
        ]
    for call in calls * strategy.is_chief:
        with pytest.raises(instep.ClusterError, match="Make this call on every worker"):
            call()
    for each in (stock, model, stock):
        each.train_on_batch(*table(4))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]
    assert_same(*([np.asarray(v) for v in (*m.weights, *m.optimizer.variables)] for m in (loaded, stock)))
    assert_same(model(x), stock(x))
    model.weights[0].assign(model.optimizer.variables[2])
    assert_same(model.predict(x, verbose=0).shape, (2, 2))
    assert_same(model.get_weights()[0], stock.optimizer.variables[2].numpy())


@TWO
def test_in_a_callback_one_worker_may_read_and_assign_alone(strategy, tmp_path):
    def history(model):
        def meddle(epoch, logs):
            if strategy.is_chief or model is stock:
                model.set_weights([weight / 2 for weight in model.get_weights()])

        def evaluate(epoch, logs):
            logs["own"] = model.evaluate(*table(2), verbose=0)

        keeper = keras.callbacks.ModelCheckpoint(tmp_path / f"{model is stock and rank(strategy)}.keras")
        chosen = [keeper, keras.callbacks.LambdaCallback(on_epoch_begin=meddle, on_epoch_end=evaluate)]
        return model.fit(*table(4), epochs=2, verbose=0, callbacks=chosen).history

    model, stock = compiled(instep.MultiWorkerMirroredStrategy(shard="parameters")), compiled(instep.get_strategy())
    assert_same(history(model), history(stock))
    assert piece_shapes(model.weights[0]) == {(3, 2)}


def save_as_a_library_does(model, path):
    file = h5py.File(path, "w")
    for index, weight in enumerate(model.weights):
        file[str(index)] = keras.ops.convert_to_numpy(weight)
    file.close()


@TWO
def test_a_librarys_own_saving_code_leaves_one_whole_file(strategy):
    def read():
        with h5py.File("own.h5") as file:
            return [file[name][()] for name in sorted(file)]

    model = compiled(instep.MultiWorkerMirroredStrategy(shard="parameters"))
    expected = compiled(instep.get_strategy()).get_weights()
    for _ in range(3):
        save_as_a_library_does(model, "own.h5")
        assert_same(read(), expected)
    if strategy.is_chief:
        with pytest.raises(instep.ClusterError, match="Make this call on every worker"):
            save_as_a_library_does(model, "own.h5")
    strategy.reduce("sum", strategy.distribute_values_from_function(lambda _: 1))
    assert_same(read(), expected)
    assert os.listdir() == ["own.h5"]


@TWO
def test_a_model_that_computes_what_it_saves_is_written_by_the_chief(strategy):
    with instep.MultiWorkerMirroredStrategy(shard="parameters").scope():
        model = keras.Sequential([keras.Input((4,)), layer := keras.layers.Dense(6, lora_rank=2)])
    layer.lora_kernel_b.assign(np.ones((2, 6)))
    kernel, first, second = (np.asarray(w) for w in (model.non_trainable_weights[0], *model.trainable_weights[-2:]))
    model.save_weights("lora.weights.h5")
    plain = keras.Sequential([keras.Input((4,)), keras.layers.Dense(6)])
    plain.load_weights("lora.weights.h5")
    assert_same(plain.get_weights()[0], kernel + first @ second)


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_a_joint_operation_in_a_callback_first_helps_the_chief_to_read(strategy):
    with instep.MultiWorkerMirroredStrategy(shard="parameters").scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.0), "mse")
    sums = []

    def on_epoch_end(*_):
        sums.extend([model.weights[0].numpy().sum()] if strategy.is_chief else [])
        sums.append(model.weights[0].value.sum())

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=on_epoch_end)]
    model.fit(np.ones((2, 2)), np.ones((2, 2)), verbose=0, callbacks=callbacks)
    assert sums == [4] * (1 + strategy.is_chief)

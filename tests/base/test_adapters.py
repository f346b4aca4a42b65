"""The facts about Keras's and JAX's private names that instep.base.adapters relies on."""

import importlib.util
import inspect
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import instep
from instep.base.adapters import (
    jax_arrays,
    jax_runtime,
    jax_tracing,
    jaxprs,
    keras_callbacks,
    keras_data,
    keras_state,
    keras_trainer,
)
from instep.cluster import progress

import jax
import keras
import numpy as np
import pytest
from helpers import mirrored, run
from jax._src import compiler
from keras.src.trainers import data_adapters
from scenarios.parts import Stage, exercised, table


def test_keras_asks_the_driver_for_everything(monkeypatch):
    model = Stage(mirrored(2), None).compiled()
    driver, asked = keras_trainer.driver_of(model), set()
    duties = {name for name in vars(keras_trainer.Driver) if not name.startswith("_")}
    for name in duties:
        stock = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *args, name=name, stock=stock: asked.add(name) or stock(*args))
    exercised(model, *table(4), 4)
    model.train_on_batch(*table(4))
    model.save("model.keras")
    assert asked == duties


@pytest.mark.parametrize("method", keras_trainer.METHODS)
def test_driven_methods_keep_their_signatures_and_documentation(method):
    mirrored(1)
    assert list(inspect.signature(getattr(keras.Model, method)).parameters)[:2] == ["self", "x"]
    assert getattr(keras.Model, method).__wrapped__.__name__ == method


def test_keras_hub_finds_the_names_that_keras_has_moved(tmp_path, monkeypatch):
    (tmp_path / "keras_hub.py").write_text("from keras.src.backend import get_keras_mask, set_keras_mask")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "keras_hub", raising=False)
    assert importlib.import_module("keras_hub").get_keras_mask(np.ones(2)) is None
    del sys.modules["keras_hub"]


def test_a_warning_points_to_the_users_line():
    step = instep.function(lambda: np.float32(count))
    with pytest.warns(UserWarning, match="count changes") as caught:
        for count in range(4):
            assert step() == count
    assert [warning.filename for warning in caught] == [__file__]


def test_a_driver_leaves_no_trace_in_a_model():
    plain, driven = Stage(None, None).compiled(), Stage(mirrored(2), None).compiled()
    assert keras_trainer.driver_of(plain) is None
    assert len(driven.variables) == len(plain.variables)
    assert "instep" not in driven.to_json()


def test_arrays_come_in_kerass_own_batches():
    arrays = keras_data.Arrays.inside(data_adapters.get_data_adapter(np.arange(5), batch_size=2, shuffle=False))
    batches = arrays.batches(arrays.columns(lambda read: read), lambda read, indices: read(indices).tolist(), 0, 0)
    assert (arrays.rows, list(batches)) == (5, [[0, 1], [2, 3], [4]])


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (keras.callbacks.History(), False),
        (keras.callbacks.ProgbarLogger(), False),
        (keras.callbacks.TensorBoard(), False),
        (keras.callbacks.TensorBoard(update_freq=5), True),
        (keras.callbacks.ModelCheckpoint("m.keras"), False),
        (keras.callbacks.ModelCheckpoint("m.keras", save_freq=5), True),
        (keras.callbacks.TerminateOnNaN(), True),
        (keras.callbacks.LambdaCallback(on_epoch_end=print), False),
        (keras.callbacks.LambdaCallback(on_train_batch_end=print), True),
        (keras.callbacks.LambdaCallback(on_batch_end=print), True),
    ],
)
def test_which_callbacks_listen_to_each_batch(callback, expected):
    assert keras_callbacks.listens(callback, "on_train_batch_end") == expected


def test_a_trace_flattens_and_replays():
    def function(x):
        return jax.jit(lambda v: jax.nn.relu(v) * np.float32([1, 2, 3]))(x).sum(), jax.numpy.cos(x)[:0].size

    x = jax.numpy.array([-1.0, 2.0, 3.0])
    operations, outputs = jaxprs.flatten(jax.make_jaxpr(function)(x), [jaxprs.Slot(x.shape, x.dtype, x)])
    assert [operation.name for operation in operations] == ["max", "mul", "reduce_sum"]
    for operation in operations:
        operation.run()
    assert [slot.value for slot in outputs] == [13, 0]


def test_jax_tells_when_its_devices_exist():
    jax.devices()
    assert jax_runtime.devices_are_in_use()


def test_a_state_scope_sees_every_read_and_write_of_a_keras_variable():
    class Spy:
        def read(self, variable):
            return jax.numpy.float32(5)

        def write(self, variable, value):
            written.append(float(value))

    variable, written = keras.Variable(1.0), []
    with keras_state.use_scope(Spy()):
        variable.assign_add(2.0)
    assert (written, float(variable.value)) == ([7], 1)


def test_the_plain_trace_lies_beneath_a_gradient():
    def function(x):
        seen.append((jax_tracing.is_traced(x), float(jax_tracing.primal(x)), jax_tracing.plain_trace()))
        return x

    seen = []
    jax.grad(function)(2.0)
    assert seen == [(True, 2, jax_tracing.EAGER)]


def test_a_thread_can_adopt_anothers_settings():
    with jax.default_matmul_precision("highest"):
        adopt = jax_tracing.capture_settings()

    def precision():
        with adopt():
            return jax.config.jax_default_matmul_precision

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(precision).result() == "highest"


def test_an_array_on_a_device_stays_free_to_move():
    first, second = (jax_tracing.on_device(jax.numpy.ones(2), device) for device in jax.devices()[:2])
    assert second.devices() == {jax.devices()[1]}
    assert (first + second).tolist() == [2, 2]


@pytest.mark.parametrize("kind", keras_callbacks._STATE)
def test_the_state_of_a_stock_callback_is_where_it_was(kind):
    source = "".join(inspect.getsource(own) for own in kind.__mro__[:-1])
    assert [name for name in keras_callbacks._STATE[kind] if f"self.{name} = " not in source] == []


def test_jax_tells_of_a_compilation_and_stores_it_where_instep_steps_in():
    ticks, changes = progress.now.ticks, []
    jax_runtime.follow_compilations(changes.append)
    jax.jit(lambda x: x + 1)(1)
    assert ([change for change in changes if change], progress.now.ticks > ticks) == ([1, -1, 1, -1], True)
    assert list(inspect.signature(compiler._cache_write).parameters)[3:5] == ["backend", "executable"]


def test_jax_tells_when_a_worker_holds_all_of_an_array():
    sharding = mirrored(2)._group.mesh.by_rows
    assert not jax_arrays.needs_other_workers(sharding, (4,))
    assert list(inspect.signature(jax_arrays.array._process_has_full_value_in_mcjax).parameters)[1:] == ["shape"]


PARTS = sorted({module.name for module in pkgutil.iter_modules(instep.__path__)} & set(instep.__all__))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.every_count] * (n != "layers")) for n in PARTS])
def test_any_part_can_be_the_first_to_load(name):
    run([sys.executable, "-c", f"import instep; instep.{name}; instep.Strategy"])


def test_rays_dashboard_and_autoscaler_start_where_instep_stops_them():
    source = Path(importlib.util.find_spec("ray").origin).with_name("_private").joinpath("node.py").read_text("utf-8")
    assert "process_info = ray._private.services.start_api_server(" in source and "self.start_monitor()" in source


def test_a_trace_tells_where_an_array_comes_from():
    found = []

    def traced(x):
        sources = jax_tracing.ancestry(jax.lax.sin(jax.lax.cos(jax.lax.exp(x))), lambda _, made_by: made_by == "cos")
        found.extend(made_by for _, made_by in sources)

    jax.make_jaxpr(traced)(1.0)
    assert found == ["sin", "cos"]


def test_a_watching_trace_hears_of_each_call_of_a_compiled_function():
    heard, x = [], jax.numpy.ones(2)
    with jax_tracing.use_trace(jax_tracing.watching_trace(lambda inputs, outputs: heard.append(outputs[0]))):
        results = [jax.nn.relu(x) for _ in range(3)]
        assert jax_tracing.plain_trace() is jax_tracing.EAGER
    assert all(any(result is own for own in heard) for result in results)


@pytest.mark.parametrize("first", ["instep", pytest.param("keras", marks=pytest.mark.every_count)])
def test_a_method_that_is_found_before_instep_has_loaded_is_driven(first, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    program = f"""
import sys, {first}
print("keras" in sys.modules, "jax" in sys.modules)
import instep, keras, numpy as np
model = keras.Sequential([keras.layers.Identity()])
predict = model.predict_on_batch
print(predict(np.ones(1)), "instep.training" in sys.modules)
from instep.base.adapters import keras_trainer
instep.Strategy
keras_trainer.attach(model, type("Driver", (), dict(run=lambda self, method, *_: method))())
print(predict(np.ones(1)))
"""
    loaded = first == "keras"
    assert run([sys.executable, "-c", program]).stdout == f"{loaded} {loaded}\n[1.] False\npredict_on_batch\n"

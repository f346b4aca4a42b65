"""A compiled function follows a name to its new value."""

import argparse
import types
import warnings

import instep

import keras
import numpy as np
import pytest
from helpers import mirrored

CELLS = """
def make(value):
    with strategy.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(value))
        return keras.Sequential([layer]), keras.optimizers.SGD(0.25, momentum=0.5)

def loss_fn(x):
    return instep.compute_average_loss(model(x)[:, 0])

def replica_step(x):
    loss_fn(x)
    _, grads = instep.value_and_grad(loss_fn, model.trainable_variables)(x)
    optimizer.apply(grads, model.trainable_variables)

@instep.function
def step(x):
    strategy.run(replica_step, args=(x,))
"""


def test_a_notebooks_cells_may_run_again():
    cells = {"__name__": "__main__", "instep": instep, "keras": keras, "strategy": mirrored(2)}
    exec(CELLS, cells)
    (x,) = cells["strategy"].distribute_dataset([np.ones((4, 1), "float32")])
    for start in (1, 5):
        exec(f"model, optimizer = make({start})", cells)
        cells["step"](x), cells["step"](x)
        assert cells["model"].get_weights()[0].item() == start - 0.25 - 0.375
    assert cells["step"].trace_count == 2


def test_closures_attributes_items_and_functions_are_followed():
    class Trainer:
        def value(self):
            return self.variable + 0

    def offset():
        return 0

    def total():
        return own + trainer.value() + parts.inner["variable"] + offset()

    own, trainer = instep.Variable(1), Trainer()
    trainer.variable, parts = instep.Variable(10), types.SimpleNamespace(inner={"variable": instep.Variable(100)})
    compiled = instep.function(total)
    assert compiled() == 111
    own = instep.Variable(2)
    assert compiled() == 112
    trainer.variable = instep.Variable(20)
    assert compiled() == 122
    parts.inner["variable"] = instep.Variable(200)
    assert compiled() == 222

    def offset():  # noqa: F811
        return 1000

    assert compiled() == 1222
    trainer.unused = instep.Variable(0)
    assert (compiled(), compiled.trace_count) == (1222, 5)


def test_a_function_that_replaces_its_own_layer_is_still_refused():
    layer = None

    @instep.function
    def step(x):
        nonlocal layer
        layer = keras.layers.Dense(1)
        return layer(x)

    step(np.ones((1, 2), "float32"))
    with pytest.raises(RuntimeError, match="anew"):
        step(np.ones((2, 2), "float32"))


SURROUNDINGS = """
import collections, dataclasses

@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0

class Plain:
    rate = 1.0

    @property
    def doubled(self):
        return 2 * self._hidden

class Scale(keras.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor

number, array, items, pairs = 1.0, np.ones(3), [1.0], {"a": 1.0}
slotted, plain, flags, module = Slotted(), Plain(), argparse.Namespace(rate=1.0), types.ModuleType("settings")
plain._hidden = module.rate = 1.0
model = keras.Sequential([keras.Input((1,)), Scale(), keras.layers.Rescaling(1.0)])
chained, schedule = collections.ChainMap({}, pairs), keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
model.compile(loss=lambda y, predicted: number * predicted)
deep = last = Plain()
for _ in range(2000):
    last.next = last = Plain()
many = {n: Plain() for n in range(2000)}
def bottom(node):
    while hasattr(node, "next"):
        node = node.next
    return node
"""


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("number", "number = 2.0"),
        ("array.sum()", "array = np.zeros(3)"),
        ("array.sum()", "array[1] = 5"),
        ("len(array)", "array = np.zeros(4)"),
        ("sum(items)", "items.append(3.0)"),
        ("items[0]", "items[0] = 3.0"),
        ("pairs['a']", "pairs['a'] = 3.0"),
        ("sum(pairs.values())", "pairs['b'] = 3.0"),
        ("pairs.get('b', 0)", "pairs['b'] = 3.0"),
        ("slotted.rate", "slotted.rate = 3.0"),
        ("plain.rate", "plain.rate = 3.0"),
        ("plain.rate", "Plain.rate = 3.0"),
        ("plain.doubled", "plain._hidden = 3.0"),
        ("getattr(flags, 'ra' + 'te')", "flags.rate = 3.0"),
        ("flags.rate", "flags.rate = 3.0"),
        ("module.rate", "module.rate = 3.0"),
        ("model(np.ones((1, 1)))", "model.layers[0].factor = 3.0"),
        ("model(np.ones((1, 1)))", "model.layers[1].scale = 3.0"),
        ("model.compute_loss(y=np.ones((1, 1)), y_pred=np.ones((1, 1)))", "number = 3.0"),
        ("model.compute_loss(y=np.ones((1, 1)), y_pred=np.ones((1, 1)))", "model.compile(loss='mse')"),
        ("schedule(0)", "schedule.initial_learning_rate = 3.0"),
        ("chained['a']", "pairs['a'] = 3.0"),
        ("(plain if number else flags).rate", "plain.rate = 3.0"),
        ("bottom(deep).rate", "last.rate = 3.0"),
        ("sum(own.rate for own in many.values())", "many[0].rate = 3.0"),
    ],
)
def test_a_new_value_is_used(read, change):
    names = {"__name__": __name__, **globals()}
    exec(f"{SURROUNDINGS}\ndef read():\n    return keras.ops.ones(()) * {read}", names)
    compiled = instep.function(names["read"])
    before = compiled(), compiled()
    exec(change, names)
    assert compiled() == compiled() == names["read"]() != before[0]
    assert compiled.trace_count == 2


def test_what_a_function_does_not_read_or_changes_itself_costs_no_trace():
    state, rows, traces, rate = {"rate": 2.0, "losses": []}, np.arange(4.0), [], 0.5

    @instep.function
    def step(x):
        traces.append(len(x))
        return x * state["rate"] * rate / len(rows)

    for size in (1, 2, 1, 2):
        state["losses"].append(step(np.ones(size, "float32")))
        rows[:], rate = rows[::-1].copy(), float("0.5")
    assert traces == [1, 2]


def test_a_flag_may_go_back_and_forth_and_an_argument_may_change():
    settings, flag = argparse.Namespace(offset=0), True
    step = instep.function(lambda settings: np.float32(settings.offset + flag))
    holder = type("Holder", (), {"offset": 0})()
    for flag in (True, False, True, False):
        assert step(holder) == flag
    holder.offset = settings.offset = 5
    assert (step(holder), step(settings), step.trace_count) == (5, 5, 4)


def test_a_number_that_changes_at_each_call_is_named():
    step = instep.function(lambda: keras.ops.ones(()) * warm_up)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for warm_up in range(5):
            assert step() == warm_up
    assert ["warm_up changes" in str(warning.message) for warning in heard] == [True]


def test_an_array_that_is_left_behind_is_found_at_any_depth():
    log = inner = []
    for _ in range(30):
        inner.extend([inner := [], *range(100)])

    def innermost(items):
        return innermost(items[0]) if items else items

    with pytest.raises(RuntimeError, match=r"stores an array in log\[-101\]"):
        instep.function(lambda x: innermost(log).append(x))(np.ones(1))


def test_a_trainers_own_records_cost_no_trace():
    class Trainer:
        def __init__(self):
            self.layer, self.losses, self.mean, self.settings = keras.layers.Dense(1), [], 0.0, {"scale": 2.0}

        def loss(self, x):
            return self.layer(x).mean() * self.settings.get("scale") + sum(self.layer.losses)

        @instep.function
        def step(self, x):
            return getattr(keras.ops, "ab" + "s"[: len(x)])(self.loss(x))

    trainer = Trainer()
    for trainer.settings["step"] in range(3):
        trainer.losses.append(trainer.step(np.ones((1, 1), "float32")))
        trainer.mean += 1
    trainer.settings["scale"] = 4.0
    assert (trainer.step(np.ones((1, 1), "float32")), trainer.step.trace_count) == (2 * trainer.losses[0], 2)

"""A compiled function follows a name to its new model, optimizer or function."""

import types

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


def test_closures_attributes_items_and_functions_are_followed_and_numbers_are_not():
    class Trainer:
        def value(self):
            return self.variable + 0

    def offset():
        return 0

    def total():
        return own + trainer.value() + parts.inner["variable"] + offset() + 0 * counter

    own, trainer, counter = instep.Variable(1), Trainer(), 0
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
    counter, trainer.unused = 1, instep.Variable(0)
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

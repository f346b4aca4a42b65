"""`expert`: each device holds its own experts, and the numbers are one device's."""

import math

import instep
from engine import models
from engine.parts import twins
from engine.transformer import fitted, tokens, transformer

import keras
import pytest
from helpers import assert_same, mirrored

hub = pytest.importorskip("keras_hub", reason="KerasHub is not installed").models
SIZES = {"vocabulary_size": 101, "num_layers": 1, "num_query_heads": 4, "num_key_value_heads": 2, "hidden_dim": 16}
SIZES |= {"intermediate_dim": 12, "num_experts": 4, "top_k": 2}
FAMILIES = {
    "Mixtral": {},
    "QwenMoe": {"moe_intermediate_dim": 12, "shared_expert_intermediate_dim": 12},
    "Qwen3Moe": {"moe_intermediate_dim": 12, "head_dim": 4},
    "GptOss": {"head_dim": 4},
}


def mixture(family):
    model = getattr(hub, f"{family}CausalLM")(getattr(hub, f"{family}Backbone")(**SIZES, **FAMILIES[family]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-4), loss, weighted_metrics=None)
    return [model]


@pytest.mark.every_count(cases="Qwen|GptOss")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_of_four_devices_holds_a_quarter_of_the_experts_and_of_their_state(family):
    model, stock = twins(mirrored(4, expert=4), lambda: mixture(family))
    assert_same(*(fitted(own, *models.text(4), batch_size=4) for own in (model, stock)))
    banks = [own for own in (*model.weights, *model.optimizer.variables) if "experts" in own.path]
    assert len(banks) >= 6
    for bank in banks:
        assert [4 * own.data.size for own in bank.value.addressable_shards] == [math.prod(bank.shape)] * 4, bank.path


@pytest.mark.every_count
def test_rows_that_the_axis_does_not_divide_are_reported():
    model, stock = twins(mirrored(2, expert=2), lambda: mixture("Mixtral"))
    with pytest.warns(UserWarning, match="a replica has 3 row.*multiple of 2"):
        assert_same(*(fitted(own, *models.text(3), batch_size=3) for own in (model, stock)))


def test_a_count_that_does_not_divide_the_experts_is_refused():
    model, _ = twins(mirrored(3, expert=3), lambda: mixture("Mixtral"))
    with pytest.raises(instep.InputError, match=r"divide the 4 experts in .*experts.*Use expert=1, 2 or 4"):
        model.train_on_batch(*models.text(3))


def test_a_model_without_experts_is_refused():
    with mirrored(2, expert=2).scope():
        model = transformer(blocks=1)
    with pytest.raises(instep.InputError, match=r"the model has no experts.*tensor=2"):
        model.train_on_batch(*tokens(2))

"""Plans for language models of which there is only a config."""

import json
import re
import sys
from pathlib import Path

import instep
from instep.base.adapters import keras_platform
from instep.tools.planning import published

import keras
import pytest
from helpers import INSTEP, run

keras_hub = pytest.importorskip("keras_hub", reason="The extra lm has KerasHub")

LOWERING = Path(__file__).parents[2] / "benchmarks" / "lowering.py"
SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 4096}


def config(**changes):
    Path("config.json").write_text(json.dumps(SMALL | changes))
    return "config.json"


@pytest.mark.every_count
def test_llama_3_8b_fits_on_eight_devices_and_its_step_lowers_for_cuda():
    text = run([sys.executable, LOWERING, "8b", "--layers", 1]).stdout
    assert "8,030,261,248 parameters" in text
    assert re.search(r"create_strategy\(shard=.*(micro_batch|remat)", text)
    assert re.search(r"\d+ all_gather.*[1-9]\d* fused attention.*reduce_scatter", text)
    assert float(re.search(r"took at most (\S+) GiB", text)[1]) < 2  # Its one layer's state would take 14.


@pytest.mark.every_count
def test_llama_3_405b_fits_on_8192_devices():
    sizes = {"hidden_size": 16_384, "intermediate_size": 53_248, "num_hidden_layers": 126, "num_attention_heads": 128}
    path = config(**sizes, num_key_value_heads=8, vocab_size=128_256, max_position_embeddings=8192)
    plan = instep.plan(path, 2048, 8192, accelerator="h100", sequence_length=8192)
    assert plan.parameters == 405_853_388_800
    assert {"pipeline", "context", "tensor", "shard_group"} <= {name for own in plan.options for name in own.settings}
    assert plan.recommended.settings["tensor"] <= 8


def test_a_few_blocks_tell_what_all_cost(monkeypatch):
    def plan():
        return instep.plan(config(num_hidden_layers=5), 8, 2, accelerator="h100", tensor=1, remat=False, micro_batch=2)

    whole = plan()
    monkeypatch.setattr(published, "_TRACED_DEPTHS", (1, 2))
    few = plan()
    assert (few.parameters, few.model_flops) == (whole.parameters, pytest.approx(whole.model_flops))
    for own, theirs in zip(few.options, whole.options, strict=True):
        assert (own.weight_bytes, own.optimizer_bytes) == (theirs.weight_bytes, theirs.optimizer_bytes)
        assert own.temporary_bytes == pytest.approx(theirs.temporary_bytes, rel=0.05)
        assert own.step_seconds == pytest.approx(theirs.step_seconds, rel=0.05)


def test_types_and_lora_change_what_is_held_and_sent():
    def option(**arguments):
        settings = {"shard": "parameters", "tensor": 1, "remat": False, "micro_batch": None}
        plan = instep.plan(config(), 8, 4, accelerator="a100", sequence_length=64, **settings, **arguments)
        return plan, plan.options[0]

    (plan, half), (_, single), (_, lora) = option(), option(dtype="fp32"), option(lora_rank=4)
    assert "bfloat16 over float32" in str(plan)
    assert half.weight_bytes == single.weight_bytes == pytest.approx(plan.parameters * 4 / 4, rel=0.001)
    # These weights fit one bucket, so they are gathered once, and their gradients are scattered in float32.
    assert single.traffic_bytes == pytest.approx(plan.parameters * (4 + 4) * 3 / 4, rel=0.15)
    assert half.traffic_bytes < 0.85 * single.traffic_bytes
    assert lora.optimizer_bytes < half.optimizer_bytes / 20
    products = 2 * 256 * (256 + 128) + 3 * 256 * 512 + 256 * 1000
    assert plan.model_flops == pytest.approx(8 * 64 * (6 * products + 12 * 64 * 256), rel=0.001)


@pytest.mark.parametrize(("accelerator", "is_fused"), [("h100", True), ("tpu-v5e", False)])
def test_a_model_that_asks_for_its_platform_is_told_the_planned_one(accelerator, is_fused):
    plan = instep.plan(config(model_type="gemma", head_dim=64), 1, 1, accelerator=accelerator, remat=False)
    assert ("Attention is fused." in plan.notes) == is_fused
    assert keras_platform.HUB_CHECKS.keys() <= vars(sys.modules["keras_hub.src.models.gemma.gemma_attention"]).keys()


def test_a_model_that_was_built_in_a_remat_scope():
    def build():
        with keras.RematScope("full"):
            return keras_hub.models.LlamaCausalLM(keras_hub.models.LlamaBackbone(100, 1, 4, 32, 64, 2))

    plan = instep.plan(build, 8, 2, "1GiB", sequence_length=16, remat=True)
    assert plan.recommended.settings["remat"]
    assert plan.parameters == build().count_params()


@pytest.mark.every_count
def test_the_command_measures_workers():
    command = [*INSTEP, "plan", Path(config()).resolve().parent, "--batch-size", 4, "--sequence-length", 32]
    found = json.loads(run([*command, "--workers", 2, "--no-remat", "--json"]).stdout)
    assert (found["devices"], found["machine"]) == (2, "cpu, as measured")
    assert not any("remat" in option["settings"] for option in found["options"])


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"model_type": "t5"}, {}, "none of the language models"),
        ({}, {"sequence_length": 5000}, "at most 4096 tokens"),
        ({}, {"dtype": "int8"}, "Use fp32, or bf16"),
        ({}, {"input_shape": (8,)}, "as sequence_length"),
        ({"hidden_size": 192, "num_attention_heads": 6}, {"tensor": 4}, "does not divide the 6 attention heads"),
    ],
)
def test_bad_input_is_named(changes, arguments, message):
    with pytest.raises(instep.InputError, match=message):
        instep.plan(config(**changes), 4, 4, "1GiB", **arguments)

"""KerasHub's own functions on sharded models."""

import inspect
import json
from pathlib import Path

import instep
from instep import testing
from tools.lm.parts import WORDS, continued, logits_of, needs_keras_hub, tensors_of, write_model

import keras
import numpy as np
import pytest
from helpers import mirrored
from safetensors.numpy import load_file, save_file

pytestmark = needs_keras_hub
IDS = np.random.default_rng(0).integers(1, WORDS, size=(2, 9))
INPUTS = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}


def load(folder, strategy=None, **options):
    import keras_hub

    with (strategy or mirrored(3, shard="parameters")).scope():
        return keras_hub.models.CausalLM.from_preset(folder, preprocessor=None, **options)


def assert_logits(logits, folder):
    np.testing.assert_allclose(logits, [logits_of(folder, row) for row in IDS], atol=1e-4)


def generated(model, sampler):
    model.compile(sampler=sampler)
    prompts = {"token_ids": IDS, "padding_mask": np.arange(9) < np.array([[2], [4]])}
    return [model.generate(prompts, stop_token_ids=None)["token_ids"].tolist() for _ in range(2)]


def test_the_places_in_keras_hub_are_where_they_were():
    from instep.base.adapters import hub_hooks, hub_models

    for owner, name in (place for places in hub_hooks.POINTS.values() for place in places):
        assert hasattr(getattr(hub_models.inner(owner), name), "__wrapped__"), (owner, name)
    for block, method in hub_models._MASKS.items():
        assert method in vars(hub_models.inner(block))
    for layer in ("PositionEmbedding", "RotaryEmbedding"):
        assert "positions" in inspect.signature(getattr(hub_models.keras_hub().layers, layer).call).parameters


@pytest.mark.parametrize("kind, dtype, files", [("gpt2", "float32", 1), ("llama", "bfloat16", 3)])
def test_a_preset_is_loaded_from_views_and_exported_with_lora_merged(kind, dtype, files, monkeypatch):
    folder, assign, assigned = write_model("model", kind, dtype, files), keras.Variable.assign, []
    with monkeypatch.context() as patch:
        patch.setattr(keras.Variable, "assign", lambda own, value: assigned.append(value) or assign(own, value))
        model = load(folder)
    assert sum(isinstance(own, np.memmap) and own.filename is not None for own in assigned) == len(model.weights)
    assert_logits(model.predict(INPUTS, verbose=0), folder)
    model.backbone.enable_lora(2)
    for factor in model.trainable_weights:
        factor.assign(np.random.default_rng(0).normal(0, 0.3, factor.shape).astype("float32"))
    model.compile()
    model.export_to_transformers("export")
    assert_logits(model.predict(INPUTS, verbose=0), "export")
    before, after = tensors_of(folder), tensors_of("export")
    changed = {name.split(".")[-2] for name in before if not np.array_equal(before[name], after[name])}
    assert changed == ({"c_attn"} if kind == "gpt2" else {"q_proj", "v_proj"})


def test_a_model_that_came_from_no_file_is_exported_too():
    import keras_hub

    with mirrored(3, shard="parameters").scope():
        model = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone(WORDS, 1, 2, 64, 24, 0, 16))
    model.export_to_transformers("export")
    assert_logits(model.predict(INPUTS, verbose=0), "export")


def test_other_architectures_read_views_of_their_files():
    from instep.base.adapters.hub_models import inner

    folder = write_model("model", "llama", "bfloat16", 2)
    with inner("utils.transformers.safetensor_utils:SafetensorLoader")(folder) as reader:
        tensor = reader.get_tensor("layers.1.mlp.up_proj.weight")
    assert isinstance(tensor, np.memmap)
    np.testing.assert_array_equal(tensor.astype("float64"), tensors_of(folder)["model.layers.1.mlp.up_proj.weight"])


def test_two_workers_generate_one_devices_tokens_and_write_one_copy(tmp_path):
    import keras_hub

    folder = write_model(tmp_path / "model", "llama", hidden_size=64)

    def work():
        import keras_hub

        model = load(folder, instep.create_strategy(shard="parameters"))
        model.export_to_transformers(tmp_path / "export")
        model.save_to_preset(str(tmp_path / "preset"))
        again = load(str(tmp_path / "preset"), instep.create_strategy(tensor=2))
        return generated(model, "greedy")[0], generated(again, keras_hub.samplers.TopKSampler(seed=1))

    samples = generated(load(folder, mirrored(1)), keras_hub.samplers.TopKSampler(seed=1))
    greedy = [row[:n] + continued(folder, row[:n], 9 - n) for row, n in zip(IDS.tolist(), (2, 4), strict=True)]
    assert samples[0] != samples[1]
    assert [tuple(own) for own in testing.run_workers(work, 2)] == [(greedy, samples)] * 2
    assert_logits([logits_of("export", row) for row in IDS], folder)


@pytest.mark.parametrize(
    "kind, changes, message",
    [
        ("gpt2", {"activation_function": "relu"}, 'activation_function "relu"'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx true"),
        ("gpt2", {"n_layer": 1}, "has the tensor h.1.attn.c_attn.bias, for which the model has no place"),
        ("gpt2", {"n_layer": 3}, "lacks the tensor h.2"),
        ("gpt2", {"n_inner": 8}, r"h.0.mlp.c_fc.weight as F32 of shape \(16, 24\)"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, 'rope_type "yarn"'),
        ("llama", {"head_dim": 8}, "head_dim 8"),
        ("llama", {"attention_bias": True}, "attention_bias true"),
        ("llama", {"tie_word_embeddings": True}, "has the tensor lm_head.weight"),
        ("llama", {"quantization_config": {"bits": 4}}, "is quantized"),
    ],
)
def test_a_model_that_would_differ_from_its_config_is_refused(kind, changes, message):
    path = Path(write_model("model", kind), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(instep.InputError, match=message):
        load("model")


def test_constants_and_a_copy_of_the_embedding_may_lie_beside_the_weights():
    tensors = load_file(file := f"{write_model('model')}/model.safetensors")
    extras = {"lm_head.weight": tensors["wte.weight"], "transformer.h.0.attn.masked_bias": np.array(-1e4, "float32")}
    save_file({f"transformer.{name}": own for name, own in tensors.items()} | extras, file)
    np.testing.assert_array_equal(load("model").backbone.token_embedding.embeddings, tensors["wte.weight"])

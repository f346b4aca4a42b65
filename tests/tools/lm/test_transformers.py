"""Comparisons with transformers, on tiny models and on published ones. `make test-lm` runs them."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

from instep.tools.hub.backbones import load_backbone
from instep.tools.hub.families import architecture_of
from instep.tools.hub.language_model import LanguageModel
from instep.tools.hub.source import Source
from tools.lm.parts import CONTEXT, WORDS, needs_keras_hub, sentences, tokenizer_of, write_lines, write_tokenizer
from tools.zoo.parts import command

import numpy as np
import pytest
from helpers import mirrored

PYTHON = os.environ.get("TRANSFORMERS_PYTHON")
pytestmark = [needs_keras_hub, pytest.mark.skipif(not PYTHON, reason="`make test-lm` runs it, beside transformers")]

SIZES = {"vocab_size": WORDS, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "eos_token_id": 0}
ROTARY = {**SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
ROTARY |= {"max_position_embeddings": CONTEXT}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}}
TINY = {
    "gpt2": {**SIZES, "n_positions": CONTEXT, "n_inner": 24},
    "llama": {**ROTARY, "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 16}},
    "mistral": {**ROTARY, **LINEAR, "sliding_window": 5, "head_dim": 16},
    "mixtral": {**ROTARY, "num_local_experts": 4, "sliding_window": 5},
    "qwen2": {**ROTARY, **LINEAR, "tie_word_embeddings": True},
    "qwen3": {**ROTARY, **LINEAR, "head_dim": 16},
    "gemma": {**ROTARY, "head_dim": 16},
    "gemma2": {
        **ROTARY,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 5,
        "attn_logit_softcapping": 5.0,
    },
}
PUBLISHED = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CHAT = [
    {"role": "user", "content": "What is 12 + 30? <b>"},
    {"role": "assistant", "content": "It is 42.\n\n"},
    {"role": "user", "content": "Et en français ?"},
    {"role": "assistant", "content": "Quarante-deux 🙂"},
]


@pytest.fixture(scope="module")
def reference():
    program = [PYTHON or sys.executable, Path(__file__).with_name("with_transformers.py")]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(*call):
            print(json.dumps(call, default=lambda path: str(path.resolve())), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "result" in answer, answer["error"]
            return answer["result"]

        yield ask


def tiny(reference, kind):
    reference("make", Path(kind), kind, TINY[kind])
    write_tokenizer(kind)
    return Path(kind)


def assert_close(reference, name, logits, documents):
    reference("logits", name, documents, Path("logits.npy"))
    gap = np.abs(np.reshape(logits, (-1, logits.shape[-1])) - np.load("logits.npy")).max()
    print(f"{name}: logits differ by {gap:.1e}")
    assert gap < 1e-3


def check_packed_logits(reference, name, replicas):
    documents = np.split(np.random.default_rng(0).integers(WORDS, size=3 * 24), [9, 24, 48, 50, 60])
    packed = {"token_ids": documents, "positions": [np.arange(len(own)) for own in documents]}
    with mirrored(replicas, shard="parameters").scope():
        source = Source(name)
        model = LanguageModel(load_backbone(source, architecture_of(source))[0])
    logits = model.predict({key: np.concatenate(own).reshape(3, 24) for key, own in packed.items()}, verbose=0)
    assert_close(reference, name, logits, [own.tolist() for own in documents])


@pytest.mark.parametrize("kind", TINY)
def test_packed_documents_have_their_own_logits_and_the_export_continues_them(reference, kind):
    check_packed_logits(reference, tiny(reference, kind), 3)
    write_lines("data.jsonl", [{"text": text} for text in sentences(9)])
    command(
        f"train lm --pretrained {kind} --data data.jsonl --model-dir run --train-steps 3 --lora-rank 2 --shard none"
    )
    check_packed_logits(reference, Path("run/export"), 1)
    command("predict --model-dir run --prompt 'the cat sees the owl and' --max-new-tokens 12 --output made.jsonl")
    expected = reference("continued", Path("run/export"), "the cat sees the owl and", 12)
    assert json.loads(Path("made.jsonl").read_text())["completion"].replace("<|start|>", "") == expected


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("gpt2", "--shard parameters"), ("llama", "--pipeline 2 --context 2"), ("mixtral", "--expert 4")],
)
def test_training_has_the_losses_of_pytorch(reference, kind, setting):
    texts, folder = sentences(9), tiny(reference, kind)
    write_lines("data.jsonl", [{"text": text} for text in texts])
    flags = f"--train-steps 8 --warmup-steps 2 --learning-rate 0.01 --dropout 0 {setting}"
    command(f"train lm --pretrained {kind} --data data.jsonl --model-dir run {flags}")
    rates = [0.01 / 3, 0.02 / 3, *(0.001 + 0.009 * (1 + math.cos(math.pi * step / 5)) / 2 for step in range(6))]
    expected = reference("losses", folder, [[*tokenizer_of(kind).encode(text).ids, 0] for text in texts], rates)
    np.testing.assert_allclose(json.loads(Path("run/results.json").read_text())["losses"], expected, rtol=2e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2", "gemma"])
def test_keras_hubs_own_loading_and_export(reference, kind):
    import keras_hub

    ids = np.random.default_rng(0).integers(WORDS, size=(3, 12))
    folder = tiny(reference, kind)
    with mirrored(3, shard="parameters").scope():
        model = keras_hub.models.CausalLM.from_preset(kind, preprocessor=None)
    logits = model.predict({"token_ids": ids, "padding_mask": np.ones_like(ids)}, verbose=0)
    assert_close(reference, folder, logits, ids.tolist())
    model.export_to_transformers("export")
    assert_close(reference, Path("export"), logits, ids.tolist())


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers(reference, name):
    from instep.tools.lm.documents import Document
    from instep.tools.lm.tokenizer import Tokenizer

    words = Tokenizer(Source(name))
    texts = ["It's 12345.67  apples,\n\n\tnaïve 🙂 <|endoftext|> end ", " x", Path(__file__).read_text()]
    chats = [CHAT] * (words.own_template is not None)
    documents = [*(Document("", text) for text in texts), *(Document("", messages=own) for own in chats)]
    expected = [own + words.stops[:1] for own in reference("ids", name, texts)] + reference("ids", name, chats)
    assert [ids.tolist() for ids, _ in words.encode(documents)] == expected


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_logits(reference, name, replicas):
    check_packed_logits(reference, name, replicas)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_after_training(reference, name):
    write_lines("data.jsonl", [{"messages": CHAT}] * 4)
    flags = "--sequence-length 128 --batch-size 4 --train-steps 2 --shard parameters --save-every 100"
    command(f"train lm --pretrained {name} --data data.jsonl --model-dir run {flags}")
    check_packed_logits(reference, Path("run/export"), 3)
    command("predict --model-dir run --prompt 'What is 2 + 3?' --max-new-tokens 8 --output made.jsonl")
    expected = reference("continued", Path("run/export"), [{"role": "user", "content": "What is 2 + 3?"}], 8)
    assert json.loads(Path("made.jsonl").read_text())["completion"] == expected

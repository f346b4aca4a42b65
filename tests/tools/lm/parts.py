"""Tiny models in the format of transformers, and their logits in NumPy. Neither uses instep or KerasHub."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

needs_keras_hub = pytest.mark.skipif(
    None in map(importlib.util.find_spec, ("keras_hub", "tokenizers")), reason="KerasHub is not installed"
)
WORDS, WIDTH, CONTEXT = 307, 16, 64  # No device count divides the vocabulary.
END, START = "<|endoftext|>", "<|start|>"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CONFIGS = {
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": WIDTH,
        "n_head": 4,
        "n_layer": 2,
        "n_inner": 24,
        "n_positions": CONTEXT,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "rms_norm_eps": 0.01,
        "max_position_embeddings": CONTEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
}


def sentences(count, seed=0):
    chance = np.random.default_rng(seed)
    nouns, verbs = ["cat", "dog", "owl", "fox", "café"], ["sees", "follows", "likes"]
    clauses = (range(chance.integers(1, 4)) for _ in range(count))
    parts = (
        [f"the {chance.choice(nouns)} {chance.choice(verbs)} the {chance.choice(nouns)}" for _ in n] for n in clauses
    )
    return [" and ".join(own) + "." for own in parts]


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return name


def write_tokenizer(folder, template=None):
    import tokenizers

    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(sentences(50), WORDS, 1, show_progress=False, special_tokens=[END, START])
    made.save(f"{folder}/tokenizer.json")
    made.save_model(str(folder))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": END, "bos_token": END, "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def tokenizer_of(folder):
    import tokenizers

    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def write_model(folder, kind="gpt2", dtype="float32", files=1, template=None, **changes):
    Path(folder).mkdir(exist_ok=True)
    config = {"model_type": kind, "vocab_size": WORDS, "eos_token_id": 0, **CONFIGS[kind], **changes}
    Path(folder, "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, template)
    chance = np.random.default_rng(0)
    tensors = {
        name: (chance.normal(("norm" in name or "ln_" in name) and "weight" in name, 0.3, shape)).astype(dtype)
        for name, shape in _shapes(config).items()
    }
    places = {
        name: f"model-{n % files}.safetensors" if files > 1 else "model.safetensors" for n, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: own for name, own in tensors.items() if places[name] == file}, f"{folder}/{file}")
    if files > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return str(folder)


def tensors_of(folder):
    found = {name: own for file in Path(folder).glob("*.safetensors") for name, own in load_file(file).items()}
    return {name.removeprefix("transformer."): own.astype("float64") for name, own in found.items()}


def _shapes(config):
    if config["model_type"] == "gpt2":
        width, inner = config["n_embd"], config["n_inner"]
        kernels = {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width), "mlp.c_fc": (width, inner)}
        kernels |= {"mlp.c_proj": (inner, width), "ln_1": (width,), "ln_2": (width,)}
        kernels = {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in kernels.items()}
        kernels["ln_f"] = (width,)
        return {
            "wte.weight": (config["vocab_size"], width),
            "wpe.weight": (config["n_positions"], width),
            **{f"{name}.weight": shape for name, shape in kernels.items()},
            **{f"{name}.bias": shape[-1:] for name, shape in kernels.items()},
        }
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {f"self_attn.{name}_proj": (shared if name in "kv" else width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    found = {f"model.layers.{n}.{name}": own for n in range(config["num_hidden_layers"]) for name, own in block.items()}
    found |= {"model.norm": (width,), **dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], width))}
    return {f"{name}.weight": shape for name, shape in found.items()}


def logits_of(folder, ids):
    """Of one document."""
    config = json.loads(Path(folder, "config.json").read_text())
    return (_gpt2 if config["model_type"] == "gpt2" else _llama)(config, tensors_of(folder), np.array(ids))


def nats_of(folder, ids):
    """Of each token but the first."""
    logits = logits_of(folder, ids)[:-1]
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), ids[1:]]


def continued(folder, ids, count):
    """The likeliest tokens, up to and with the end of a text."""
    made = []
    while len(made) < count and made[-1:] != [0]:
        made.append(int(logits_of(folder, ids + made)[-1].argmax()))
    return made


def _attend(query, key, value):
    """Each is tokens x heads x features."""
    key, value = (np.repeat(own, query.shape[1] // own.shape[1], 1) for own in (key, value))
    shares = np.exp(np.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5) * np.tri(len(query))
    return np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), value).reshape(len(query), -1)


def _gpt2(config, tensors, ids):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def dense(x, name):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][ids] + tensors["wpe.weight"][: len(ids)]
    for block in (f"h.{n}" for n in range(config["n_layer"])):
        parts = dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(len(ids), 3, config["n_head"], -1)
        x = x + dense(_attend(*parts.swapaxes(0, 1)), f"{block}.attn.c_proj")
        inner = dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        inner = inner / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (inner + 0.044715 * inner**3)))
        x = x + dense(inner, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ tensors["wte.weight"].T


def _llama(config, tensors, ids):
    size = config["hidden_size"] // config["num_attention_heads"]
    theta = config.get("rope_parameters", config)["rope_theta"]
    turns = np.exp(1j * np.outer(np.arange(len(ids)), theta ** -(np.arange(0, size, 2) / size)))[:, None]

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def dense(x, name):
        return x @ tensors[f"{name}.weight"].T

    def turned(x):
        x = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([x.real, x.imag], -1)

    x = tensors["model.embed_tokens.weight"][ids]
    for block in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        normed = norm(x, f"{block}.input_layernorm")
        query, key, value = (dense(normed, f"{block}.self_attn.{n}_proj").reshape(len(ids), -1, size) for n in "qkv")
        x = x + dense(_attend(turned(query), turned(key), value), f"{block}.self_attn.o_proj")
        gate, up = (
            dense(norm(x, f"{block}.post_attention_layernorm"), f"{block}.mlp.{n}_proj") for n in ("gate", "up")
        )
        x = x + dense(gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.down_proj")
    return dense(norm(x, "model.norm"), "lm_head")

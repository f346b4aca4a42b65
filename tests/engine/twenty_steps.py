"""`python twenty_steps.py MODEL DEVICES SETTINGS...` writes the losses of 20 steps under each, to SETTING.json.

MODEL is "gpt2" or "llama" for a tiny random model, or one of KerasHub's presets. With 0 devices it is stock Keras.
"""

import contextlib
import json
import sys
from pathlib import Path

import instep

name, devices, *settings = sys.argv[1:]
instep.set_logical_cpus(max(int(devices), 1))
import keras  # noqa: E402
import keras_hub  # noqa: E402
import numpy as np  # noqa: E402

ROWS, LENGTH = 12, 8


def make():
    models = keras_hub.models
    if name == "gpt2":
        return models.GPT2CausalLM(models.GPT2Backbone(101, 2, 4, 24, 96, 0.1, LENGTH))
    if name == "llama":
        return models.Llama3CausalLM(models.Llama3Backbone(101, 2, 4, 24, 50, 2, dropout=0.1))
    return models.CausalLM.from_preset(name, preprocessor=None)


for setting in settings:
    options = json.loads(setting)
    strategy = instep.create_strategy(**options) if int(devices) else None
    keras.utils.set_random_seed(0)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = make()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
        rate = 1e-2 if name in ("gpt2", "llama") else 5e-5
        model.compile(keras.optimizers.AdamW(rate, epsilon=1e-6, global_clipnorm=1.0), loss, weighted_metrics=None)
    random = np.random.default_rng(0)
    losses = []
    for _ in range(20):
        ids = random.integers(0, 101, (ROWS, LENGTH + 1), dtype="int32")
        x = {"token_ids": ids[:, :-1], "padding_mask": np.ones((ROWS, LENGTH), "int32")}
        model.reset_metrics()
        counted = (random.random((ROWS, LENGTH)) < 0.7).astype("float32")
        losses.append(float(model.train_on_batch(x, ids[:, 1:], counted, return_dict=True)["loss"]))
    if strategy is None or strategy.is_chief:
        Path(f"{devices} {'-'.join(f'{key}={value}' for key, value in options.items())}.json").write_text(
            json.dumps(losses)
        )

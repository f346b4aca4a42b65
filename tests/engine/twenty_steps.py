"""`python twenty_steps.py MODEL DEVICES SETTINGS...` writes the losses and the weights of 20 steps under each.

MODEL is "unet", or what `models.language_model` takes. With 0 devices it is stock Keras. The variable RATE
sets a tiny language model's learning rate.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import instep

name, devices, *settings = sys.argv[1:]
instep.set_logical_cpus(max(int(devices), 1))
import keras  # noqa: E402
import models  # noqa: E402

ROWS = 12

for setting in settings:
    options = json.loads(setting)
    strategy = instep.create_strategy(**options) if int(devices) else None
    keras.utils.set_random_seed(0)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = (
            models.unet() if name == "unet" else models.language_model(name, rate=float(os.environ.get("RATE", 1e-2)))
        )
    losses = []
    for step in range(20):
        batch = (models.pictures if name == "unet" else models.text)(ROWS, seed=step)
        losses.append(float(model.train_on_batch(*batch, return_dict=True)["loss"]))
    weights = [value.tolist() for value in model.get_weights()] if model.count_params() < 10**6 else []
    if strategy is None or strategy.is_chief:
        Path(f"{devices} {'-'.join(f'{key}={value}' for key, value in options.items())}.json").write_text(
            json.dumps({"losses": losses, "weights": weights})
        )

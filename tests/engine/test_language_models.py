"""KerasHub's language models and a U-Net give one device's losses and weights under each option, and under several."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, launch, run

pytest.importorskip("keras_hub", reason="KerasHub is not installed")

PROGRAM = Path(__file__).with_name("twenty_steps.py")
ALONE = [{"shard": "parameters"}, {"shard": "optimizer"}, {"micro_batch": 1}, {"remat": True}]
TOGETHER = {"shard": "parameters", "micro_batch": 1, "remat": True}
SETTINGS = {
    4: [*ALONE, {"tensor": 2}, {"shard": "parameters", "shard_group": 2}, {**TOGETHER, "tensor": 2}],
    5: [*ALONE, TOGETHER],
    6: [*ALONE, {"tensor": 2}, {"shard": "parameters", "shard_group": 3}, {**TOGETHER, "tensor": 2, "shard_group": 3}],
}


def compare(model, workers, devices, settings):
    run([sys.executable, PROGRAM, model, 0, "{}"])
    launch(workers, PROGRAM, model, devices, *map(json.dumps, settings), timeout=1800)
    expected, *found = (json.loads(path.read_text()) for path in sorted(Path().glob("*.json")))
    assert_same([own["losses"] for own in found], [expected["losses"]] * len(settings), rtol=2e-5)
    return [[np.array(weight) for weight in own["weights"]] for own in (expected, *found)]


@pytest.mark.every_count
@pytest.mark.parametrize("model", ["gpt2", "llama"])
@pytest.mark.parametrize(("workers", "devices"), [(1, 4), (1, 5), (1, 6), (2, 2)])
def test_twenty_steps_match_stock_keras(model, workers, devices):
    compare(model, workers, devices, SETTINGS[workers * devices])


@pytest.mark.every_count
@pytest.mark.parametrize("model", ["gpt2", "llama", "mixtral", "unet"])
@pytest.mark.parametrize(("workers", "devices"), [(1, 8), (2, 2)])
def test_the_model_axes_match_stock_keras_alone_and_in_pairs(monkeypatch, model, workers, devices):
    monkeypatch.setenv("RATE", "0.001")  # At ten times that, rounding alone sends a token to another expert.
    axes = ["pipeline", "tensor", *["context"] * (model != "unet"), *["expert"] * (model == "mixtral")]
    settings = [dict.fromkeys(own, 2) for count in (1, 2) for own in itertools.combinations(axes, count)]
    settings.append({**TOGETHER, **dict.fromkeys([axes[0], axes[-1]][: devices // 2], 2)})
    expected, *found = compare(model, workers, devices, settings)
    assert_same(found, [expected] * len(settings))

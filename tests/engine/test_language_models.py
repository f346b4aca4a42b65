"""KerasHub's language models give one device's losses under each option, and under all together."""

import json
import sys
from pathlib import Path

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


@pytest.mark.every_count
@pytest.mark.parametrize("model", ["gpt2", "llama"])
@pytest.mark.parametrize(("workers", "devices"), [(1, 4), (1, 5), (1, 6), (2, 2)])
def test_twenty_steps_match_stock_keras(model, workers, devices):
    settings = list(map(json.dumps, SETTINGS[workers * devices]))
    run([sys.executable, PROGRAM, model, 0, "{}"])
    launch(workers, PROGRAM, model, devices, *settings, timeout=1800)
    expected, *found = (json.loads(path.read_text()) for path in sorted(Path().glob("*.json")))
    assert_same(found, [expected] * len(settings), rtol=2e-5)

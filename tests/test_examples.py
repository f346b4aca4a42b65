"""The examples run, and print the same figures however they are spread."""

import re
import sys
from pathlib import Path

import pytest
from helpers import launch, run

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.every_count
@pytest.mark.parametrize("name", ["keras_fit.py", "custom_loop.py", "resumable.py"])
def test_an_example_prints_the_same_on_one_device_and_three_workers(name):
    alone, together = run([sys.executable, EXAMPLES / name]), launch(3, EXAMPLES / name)
    loss, accuracy = figures(alone.stdout)
    assert accuracy > 0.8
    assert figures(together.stdout) == pytest.approx([loss, accuracy], abs=0.002)


def figures(text):
    return [float(number) for number in re.search(r"loss ([\d.]+), accuracy ([\d.]+)", text).groups()]

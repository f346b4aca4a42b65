"""Random pipelines give what tf.data gave, and resume anywhere."""

import gzip
import itertools
import json
import random

from data import pipelines
from data.parts import LIBRARY, through_json, with_chance
from data.pipelines import build, plain

import numpy as np
import pytest

CASES = json.loads(gzip.decompress((pipelines.RECORDED / "elements.json.gz").read_bytes()))["cases"]


def test_a_pass_has_the_elements_of_tf_data():
    for case, expected in CASES.items():
        dataset = build(LIBRARY, case)
        assert plain(list(dataset)) == expected, case
        assert dataset.cardinality() in (-2, len(expected)), case


@pytest.mark.parametrize("everywhere", [False, pytest.param(True, marks=pytest.mark.every_count)])
def test_a_resumed_pass_is_the_rest_of_an_unbroken_one(everywhere):
    for case in map(str, range(pipelines.COUNT if everywhere else 60)):
        np.random.seed(0)
        unbroken = build(LIBRARY, case, with_chance)
        list(unbroken)
        positions, second = [], []
        for element in itertools.chain([None], elements := iter(unbroken)):
            second += [plain(element)] * bool(positions)
            positions.append(through_json(elements.get_state()))
        third = plain(list(unbroken))
        for count in random.Random(case).sample(range(len(positions)), min(len(positions), 12 if everywhere else 1)):
            resumed = build(LIBRARY, case, with_chance)
            resumed.set_state(positions[count])
            assert [plain(list(resumed)), plain(list(resumed))] == [second[count:], third], (case, count)

"""`instep verify` names each planted mistake, and passes right programs."""

import re
from pathlib import Path

from tools.verification.programs import MISTAKES, RIGHT

import pytest
from helpers import INSTEP, run, script

EXAMPLES = Path(__file__).parents[3] / "examples"
USUAL = ("a regulariser on each replica", "optax")


def cases(names):
    return [pytest.param(name, marks=[pytest.mark.every_count] * (name not in USUAL)) for name in names]


def verify(*arguments, code):
    done = run([*INSTEP, "verify", *arguments], code)
    print(done.stdout, done.stderr)
    return " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("name", cases(MISTAKES))
def test_a_planted_mistake_gets_its_repair(name):
    flags, program, quantity, cause, repair = MISTAKES[name]
    text = verify(*flags, script(program), code=1)
    ((where, found_cause, found_repair),) = re.findall(
        r"At (.*?) Gap: .*? Cause: (.*?) Repair: (.*?)(?= At | Note:|$)", text
    )
    assert quantity in where and cause in found_cause and repair in found_repair
    assert "Expected:" not in text


@pytest.mark.parametrize("name", cases(RIGHT))
def test_a_right_program_passes(name):
    flags, program = RIGHT[name]
    text = verify(*flags, script(program), code=0)
    assert all(
        kind in text for kind in ("batches", "gradients", "weights", "results" if "optax" in program else "metrics")
    )
    assert "With all its batches and epochs" in text and "ended early" not in text
    assert ("Expected: each replica normalises" in text) == ("batch_statistics" in program)
    assert ("Expected: gradients travel in bfloat16" in text) == ("gradient_dtype" in program)
    assert ("Expected: the program gives each replica random numbers" in text) == ("fold_in" in program)

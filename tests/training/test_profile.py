"""Profile divides a step's time, and leaves a trace."""

import gzip
import json
import re
from pathlib import Path

import instep
from instep import testing
from instep.callbacks import Profile
from instep.engine.kernels.transfers import ARRIVED, AWAITING, SUMMING
from instep.testing import strategies as named
from instep.training import timeline
from instep.training.diagnosis import diagnose
from instep.training.input.feed import READING
from training.parts import X, Y, compiled

import jax
import keras
import pytest
from helpers import assert_same, mirrored


def event(name, start, stop, on_device=False):
    return {
        "ph": "X",
        "name": name,
        "ts": start * 1000,
        "dur": (stop - start) * 1000,
        "args": {"hlo_op": name} if on_device else {},
    }


def test_each_moment_counts_once_and_only_steady_steps_count():
    marks = [event(timeline.MARK, time, time) for time in (0, 1, 2, 100, 120, 500, 520, 530, 900, 901, 902)]
    operations = [("while.1", 100, 120), ("dot", 101, 105), ("fusion", 103, 108), ("all-reduce.2", 107, 112)]
    operations += [("dot", 200, 400), ("ffi_call", 500, 510)]
    on_host = [(READING, 110, 115), (SUMMING, 502, 504), ("lower_sharding_computation", 600, 700)]
    events = [*marks, *(event(*own, True) for own in operations), *(event(*own) for own in on_host), {"ph": "M"}]
    # Whole epochs from 100 and from 500 hold 4 steps. The trace's start disturbs the first, and a compilation the last.
    times = timeline.divide(events, [0, 1, 1, 0, 1, 0, 3, 0, 1, 1, 1])
    assert times == {"step": 40 / 4, "compute": 15 / 4, "communication": 6 / 4, "input": 3 / 4, "host": 16 / 4}


def test_a_wait_for_another_host_is_communication_unless_work_hides_it():
    marks = [event(timeline.MARK, time, time) for time in (0, 1, 2, 100, 120, 130, 131)]
    events = [*marks, event("dot", 100, 110, True), event(AWAITING, 105, 105), event(ARRIVED, 118, 118)]
    times = timeline.divide(events, [0, 1, 1, 0, 1, 0, 0])
    assert times == {"step": 20, "compute": 10, "communication": 8, "input": 0, "host": 2}


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([(2, 90, 5, 3), (2, 85, 10, 3)], "^Compute limits"),
        ([(60, 35, 2, 3), (58, 35, 4, 3)], "^Input limits the step, and takes 60% .* prefetch"),
        ([(0, 40, 0, 60)], "^The host limits"),
        ([(2, 45, 50, 3), (2, 40, 55, 3)], '^Communication limits .* 50% .*"replica".*gradient_dtype'),
        ([(2, 45, 50, 3), (2, 90, 5, 3), (2, 45, 50, 3)], "^One slow worker .* 45% of it for worker 1, .* on compute"),
        ([(2, 40, 55, 3), (55, 40, 2, 3)], "^One slow worker .* worker 1, .* on input"),
    ],
)
def test_the_diagnosis(workers, expected):
    times = {f"worker {n}": dict(zip(timeline.PARTS, own, strict=True), step=100) for n, own in enumerate(workers)}
    assert re.search(expected, diagnose(times, mirrored(2)._group, has_statistics=True))


@testing.generate(testing.combine(strategy=[None, named.multi_worker_2x1]))
@pytest.mark.every_count(cases="strategy=None")
def test_a_profile_of_fit(strategy, tmp_path):
    model, stock, profile = compiled(strategy), compiled(), Profile(tmp_path / "profile", steps=6)
    model.fit(X, Y, batch_size=4, epochs=3, shuffle=False, verbose=0, callbacks=[profile])
    stock.fit(X, Y, batch_size=4, epochs=3, shuffle=False, verbose=0)
    assert_same(model.get_weights(), stock.get_weights())
    name = f"worker-{int(bool(strategy) and not strategy.is_chief)}"
    assert json.loads((profile.log_dir / f"{name}.json").read_text()) == profile.times
    assert sum(profile.times[part] for part in timeline.PARTS) == pytest.approx(profile.times["step"])
    assert profile.times["compute"] > 0 and (profile.times["communication"] > 0) == bool(strategy)
    events = json.loads(gzip.decompress((profile.log_dir / f"{name}.trace.json.gz").read_bytes()))["traceEvents"]
    assert "limits the step" in profile.diagnosis
    assert READING in {event.get("name") for event in events}


def test_a_profile_after_a_failed_fit_and_of_too_few_steps():
    model = compiled(mirrored(2))
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, batch_size=4, verbose=0, callbacks=[Profile("first"), failing])
    quiet = jax.profiler.ProfileOptions()
    quiet.python_tracer_level = 0
    with (
        jax.profiler.trace("own", profiler_options=quiet),
        pytest.raises(instep.InputError, match="the other profiler"),
    ):
        model.fit(X, Y, batch_size=4, verbose=0, callbacks=[Profile("beside")])
    with pytest.warns(match="timed no step"):
        model.fit(X[:16], Y[:16], batch_size=4, verbose=0, callbacks=[Profile("short")])
    model.fit(X, Y, batch_size=4, epochs=2, verbose=0, callbacks=[Profile("second")])
    assert [path.parent.name for path in Path().glob("*/worker-0.json")] == ["second"]


def test_bad_settings():
    with pytest.raises(instep.InputError, match="steps is 0"):
        Profile("profile", steps=0)
    Path("file").touch()
    with pytest.raises(instep.InputError, match="cannot be written in file"):
        compiled().fit(X, Y, verbose=0, callbacks=[Profile("file")])

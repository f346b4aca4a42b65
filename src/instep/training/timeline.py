"""Divide the time in a profiler's trace between input, compute, communication and the host."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from instep.engine.kernels.transfers import ARRIVED, AWAITING, SUMMING
from instep.training.callbacks import LEAD
from instep.training.input.feed import READING

import numpy as np

MARK = "instep step"
PARTS = ("input", "compute", "communication", "host")
_COLLECTIVE = re.compile(r"ppermute|psum|pm(ax|in)|all[-_](reduce|gather|to)|reduce[-_]scatter|collective|nccl")
_CONTAINER = re.compile(r"while|cond|call|closed_call")  # Their parts have events of their own.
_LOWERING = "lower_sharding_computation"
# Where several things happen at once, the first of them counts. So input that the devices do not wait for is free.
_RANKS = ("communication", "compute", "communication", "input")
_Event = dict[str, Any]


def divide(events: Sequence[_Event], steps: Sequence[int]) -> dict[str, float]:
    """The milliseconds of a mean step and of its parts. `steps` has the number that led up to each mark."""
    events = [event for event in events if event.get("ph") == "X"]
    ranked = [(rank, own["ts"], own["ts"] + own["dur"]) for own in events if (rank := _rank(own)) is not None]
    begun, ended = (sorted(own["ts"] for own in events if own["name"] == name) for name in (AWAITING, ARRIVED))
    ended = [time for time in ended if begun and time >= begun[0]]
    ranked += [(2, *wait) for wait in zip(begun, ended, strict=False)]
    spans = _steady_spans(events, steps)
    if not spans or not any(_RANKS[rank] == "compute" for rank, *_ in ranked):
        return {}
    times = np.unique([time for _, *ends in (*ranked, *spans) for time in ends])
    left = np.diff(times) * _covered(times, [ends for _, *ends in spans]) / 1000 / sum(span[0] for span in spans)
    totals = {"step": float(left.sum()), **dict.fromkeys(PARTS, 0.0)}
    for rank, part in enumerate(_RANKS):
        is_own = _covered(times, [ends for own, *ends in ranked if own == rank])
        totals[part] += float(left[is_own].sum())
        left[is_own] = 0
    return totals | {"host": float(left.sum())}


def _rank(event: _Event) -> int | None:
    name = event["name"]
    if {"hlo_op", "hlo_category"}.isdisjoint(event.get("args", ())):
        return {SUMMING: 0, READING: 3}.get(name)
    return None if _CONTAINER.match(name) else 2 if _COLLECTIVE.match(name) else 1


def _steady_spans(events: Sequence[_Event], steps: Sequence[int]) -> list[tuple[int, float, float]]:
    """The steps between two marks, with their times. A mark after no steps begins an epoch, or ends `fit`."""
    marks = sorted(event["ts"] for event in events if event["name"] == MARK)
    spans = [(count, *ends) for count, ends in zip(steps[1:], itertools.pairwise(marks), strict=False)]
    lowerings = [event["ts"] for event in events if event["name"] == _LOWERING]
    steady = []
    for has_steps, group in itertools.groupby(spans, lambda span: span[0] > 0):
        run = list(group)
        held_up = [n for n, (_, start, end) in enumerate(run) if any(start <= time < end for time in lowerings)]
        is_cut_short = run[-1] is spans[-1]
        if held_up or is_cut_short or run[0] is spans[0]:  # Only over a whole epoch does the host's lead even out.
            usable = run if is_cut_short else run[:-LEAD]
            run = [span for n, span in enumerate(usable) if not any(0 <= n - own <= LEAD for own in (-1, *held_up))]
        steady += run if has_steps else []
    return steady


def _covered(times: np.ndarray, spans: Sequence[Sequence[float]]) -> np.ndarray:
    """For each stretch between two of `times`, whether a span holds it."""
    starts, ends = np.sort(np.reshape(spans, (-1, 2)), axis=0).T
    return np.searchsorted(starts, times[:-1], "right") > np.searchsorted(ends, times[:-1], "right")

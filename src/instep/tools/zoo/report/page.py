"""Gather what the report shows. The template escapes every name."""

import base64
import importlib.resources
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from instep.tools.zoo.bar import clock, rate
from instep.tools.zoo.config import Config
from instep.tools.zoo.history import History
from instep.tools.zoo.loaders import Loader
from instep.tools.zoo.report import charts, timeline
from instep.tools.zoo.scoring import Scores
from instep.tools.zoo.tracker import Tracker
from instep.tools.zoo.views import View

import numpy as np
from PIL import Image

_MOST_CLASSES, _MISTAKES = 20, 24
_FOLDERS = re.compile(r"^(record \d+ of |).*/")


def render_report(
    config: Config,
    model: str,
    result: Mapping[str, Any],
    tracker: Tracker,
    test: Loader | None,
    classes: Sequence[str],
    view: View,
) -> str:
    """The page's text."""
    import jinja2  # slow to import

    source = (importlib.resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    scores = tracker.scores
    return template.render(
        config=config,
        model=model,
        result=result,
        time=clock(result["seconds"]),
        speed=rate(result["examples_per_second"]).split()[0],
        epochs=len(tracker.history.epochs),
        frame=charts,
        charts=_charts(tracker.history),
        strip=timeline,
        timeline=timeline.of_this_job(result["workers"], result["seconds"]),
        classes=classes,
        confusion=scores and _confusion(scores, len(classes)),
        mistakes=_mistakes(scores, test, view) if scores and test else [],
    )


def _charts(history: History) -> list[charts.Chart]:
    def line(name: str, style: str, key: str) -> charts.Line:
        entries = history.tests if "test" in style else history.curve
        return charts.Line(name, style, [(entry["step"], entry[key]) for entry in entries])

    accuracies = [
        line(f"{split} {name}", f"{split} {style}", key)
        for split in ("training", "test")
        for name, style, key in (("top-1", "", "accuracy"), ("top-5", "dashed", "top_5_accuracy"))
    ]
    return [
        charts.chart("Loss", [line(split, split, "loss") for split in ("training", "test")]),
        charts.chart("Accuracy", accuracies, is_share=True),
        charts.chart("Throughput", [line("images per second", "training", "examples_per_second")]),
        charts.chart("Waiting for input", [line("share of the time", "training", "input_wait_share")], is_share=True),
    ]


def _confusion(scores: Scores, classes: int) -> dict[str, Any]:
    """Of many classes, those in the most frequent confusions. A last column has the rest of each row."""
    is_wrong = scores.label != scores.guess
    pairs, counts = np.unique(np.stack([scores.label, scores.guess], 1)[is_wrong], axis=0, return_counts=True)
    by_interest = [*pairs[np.argsort(-counts, kind="stable")].ravel().tolist(), *np.unique(scores.label).tolist()]
    shown = (
        list(range(classes)) if classes <= _MOST_CLASSES else sorted(list(dict.fromkeys(by_interest))[:_MOST_CLASSES])
    )
    rows = []
    for label in shown:
        guesses = np.bincount(scores.guess[scores.label == label], minlength=classes)
        rows.append({"label": label, "counts": guesses[shown].tolist(), "total": int(guesses.sum())})
    return {"shown": shown, "rows": rows, "images": len(scores.label), "wrong": int((~scores.is_right).sum())}


def _mistakes(scores: Scores, test: Loader, view: View) -> list[dict[str, Any]]:
    """The rows whose labels the model found least probable."""
    wrong = np.flatnonzero((scores.label != scores.guess) & np.isfinite(scores.chance))
    rows = wrong[np.argsort(scores.chance[wrong], kind="stable")[:_MISTAKES]].tolist()
    return [
        {"name": name, "place": _FOLDERS.sub(r"\1", name), "source": _data_address(pixels, view)}
        | {key: column[row] for key, column in scores._asdict().items()}
        for row, (name, pixels) in zip(rows, test.pictures(rows), strict=True)
    ]


def _data_address(pixels: np.ndarray, view: View) -> str:
    levels = np.nan_to_num(pixels * (255 / view.white)).clip(0, 255).round().astype(np.uint8)
    kind = "png" if view.side <= 64 else "jpeg"
    Image.fromarray(levels[..., 0] if view.channels == 1 else levels).save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"

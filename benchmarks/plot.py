"""Draw docs/speed.svg from the table of step times in docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
ROW = r"^\| ([\w-]+) \| ([\d.]+ \(.*?\)) \| ([\d.]+ \(.*?\)) \|"
COLOURS = {"instep": "#1f6fb2", "DDP": "#a7adb3"}

rows = re.findall(ROW, (DOCS / "performance.md").read_text(encoding="utf-8"), re.M)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "instep"})
figure, panels = plt.subplots(1, len(rows), figsize=(9, 2.8), layout="constrained")
for panel, (model, *cells) in zip(panels, rows, strict=True):
    for (name, colour), cell in zip(COLOURS.items(), cells, strict=True):
        median, least, most = map(float, re.findall(r"[\d.]+", cell))
        bar = panel.bar(name, median, color=colour, yerr=[[median - least], [most - median]], capsize=3)
        panel.bar_label(bar, [f"{median:g}"], label_type="center", color="white" if name == "instep" else "black")
    panel.set(title=model, yticks=[])
    panel.spines[["top", "left", "right"]].set_visible(False)
figure.suptitle("Milliseconds a step, on two CPU workers: median and range. Lower is better.")
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})

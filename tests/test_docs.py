"""The manual's examples run, and the names on the migration page exist."""

import re
from pathlib import Path

import instep

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md")}
EXAMPLES = {name: found for name, text in PAGES.items() if (found := re.findall(r"```python\n(.*?)```", text, re.S))}


@pytest.mark.parametrize(
    "page", [pytest.param(p, marks=[pytest.mark.every_count] * (p == "servers.md")) for p in sorted(EXAMPLES)]
)
def test_a_pages_examples_run_in_order(page):
    assert "assert " in "".join(EXAMPLES[page])
    names = {"__name__": "example"}
    for example in EXAMPLES[page]:
        exec(compile(example, page, "exec"), names)


def test_the_readme_shows_the_first_pages_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)
    assert example in EXAMPLES["index.md"][0].replace("history = ", "")


def test_names_that_keep_their_spelling_exist():
    rows = re.findall(r"^\| (.*) \| `instep\.` and the same name", PAGES["migration.md"], re.M)
    names = [name.rpartition(".")[2] for row in rows for name in re.findall(r"`(.*?)`", row)]
    assert len(names) > 30
    assert [name for name in names if not hasattr(instep, name)] == []

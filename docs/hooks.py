"""For MkDocs: put the examples in the site, so that the pages' links to them work there as in a checkout."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".sbatch": "sh", ".yaml": "yaml"}


def on_files(files: Files, config: Any) -> Files:
    for path in sorted(own for own in ROOT.glob("examples/**/*") if own.suffix in LANGUAGES):
        page = f"# {path.name}\n\n````{LANGUAGES[path.suffix]}\n{path.read_text(encoding='utf-8')}````\n"
        file = File.generated(config, f"{path.relative_to(ROOT).as_posix()}.md", content=page)
        file.inclusion = file.inclusion.NOT_IN_NAV
        files.append(file)
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./(examples/[\w/.]+)\)", r"](\1.md)", markdown)

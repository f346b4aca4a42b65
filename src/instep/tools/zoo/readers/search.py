"""Find a dataset's files, also in the folders that unpacking an archive makes."""

import os
import re
from pathlib import Path

from instep.base.errors import InputError


def find_files(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """The files with such a name in `folder`, or else in the nearest of the two levels below that has any."""
    level = [folder]
    for _ in range(3):
        entries = [entry for parent in level for entry in _listing(parent) if not entry.name.startswith(".")]
        if found := sorted(Path(entry) for entry in entries if name.fullmatch(entry.name) and not entry.is_dir()):
            return found
        level = [Path(entry) for entry in entries if entry.is_dir()]
    return []


def unreadable(path: Path, error: OSError) -> InputError:
    """The error for a file that was found and cannot be read."""
    return InputError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.")


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:  # such as lost+found
        return []

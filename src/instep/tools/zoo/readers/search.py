"""Find a dataset's files, also in the folders that unpacking an archive makes."""

import re
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.base.storage import AnyPath


def find_files(folder: AnyPath, name: re.Pattern[str]) -> list[AnyPath]:
    """The files with such a name in `folder`, or else in the nearest of the two levels below that has any."""
    level = [folder]
    for _ in range(3):
        listings = zip(level, storage.each(_listing, level), strict=True)
        entries = [
            (parent / own.name, own) for parent, listing in listings for own in listing if own.name[:1] not in "."
        ]
        if found := sorted(path for path, entry in entries if name.fullmatch(entry.name) and not entry.is_dir()):
            return found
        level = [path for path, entry in entries if entry.is_dir()]
    return []


def unreadable(path: AnyPath, error: OSError) -> InputError:
    """The error for a file that was found and cannot be read."""
    return InputError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.")


def _listing(folder: AnyPath) -> list[Any]:
    try:
        return storage.scan(folder)
    except OSError:  # such as lost+found
        return []

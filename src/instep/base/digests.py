"""A short name for a value, the same in every process."""

import hashlib
from typing import Any


def short_digest(value: Any) -> str:
    """Of its `repr`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]

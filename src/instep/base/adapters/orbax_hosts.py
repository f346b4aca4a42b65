"""Orbax's numbering of a job's processes."""

from collections.abc import Callable
from typing import Any

import jax


def number_hosts_with(worker_of: Callable[[Any], int]) -> None:
    """Patch Orbax. It writes NumPy arrays only in its process 0, and in any other silently leaves them out."""
    from orbax.checkpoint._src.multihost import multihost

    multihost.process_index = lambda: worker_of(jax.local_devices()[0])
    multihost.process_index_from_device = worker_of

"""What a private Ray needs beyond the arguments of `ray.init`."""

import contextlib
import sys
from collections.abc import Iterator
from unittest import mock


def is_connected() -> bool:
    """Whether this process uses a Ray. It does not import one."""
    return bool((ray := sys.modules.get("ray")) and ray.is_initialized())


@contextlib.contextmanager
def private_settings() -> Iterator[None]:
    """A block in which a new Ray stays on loopback, and starts neither its dashboard's process nor its autoscaler.

    That process asks cloud metadata servers where it runs, even with the dashboard and the usage statistics off.
    """
    import ray._raylet

    # The program may have imported Ray before its variables were set.
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
        mock.patch("ray._private.node.Node.start_monitor"),
    ):
        yield

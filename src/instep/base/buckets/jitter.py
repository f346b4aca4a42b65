"""Keep the storage libraries away from Python's global generator."""

import random
import sys

_LIBRARIES = ("botocore.", "aiobotocore.", "gcsfs.", "google.auth.")


def make_private() -> None:
    """They draw the pause before a retry. A fault in the network would thereby change a program's own draws."""
    for name, module in list(sys.modules.items()):
        if name.startswith(_LIBRARIES) and module is not None and vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()

"""Files from Hugging Face. This module loads neither JAX nor Keras."""

import re
from pathlib import Path

from instep.base.errors import InputError
from instep.cluster import progress

import safetensors


def is_hub_name(name: str) -> bool:
    """Whether it has the form org/name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def download(name: str, file: str, repair: str) -> Path | None:
    """One of a model's files, in the client's cache. None if the model has no such file."""
    import huggingface_hub  # slow to import

    try:
        with progress.slow_work():
            path = Path(huggingface_hub.hf_hub_download(name, file))
            # The client trusts its cache, where a crash or a broken lock may have left a part of a file.
            if file.endswith(".safetensors") and not _is_whole(path):
                huggingface_hub.hf_hub_download(name, file, force_download=True)
    except Exception as error:  # The hub's client has its own errors, and lets its HTTP library's through.
        if _is_known_to_lack(name, file, error):
            return None
        first = error.__cause__ or error
        cause = f"{type(first).__name__}: {first}".splitlines()[0]
        raise InputError(
            f"{name} is no folder, and could not be fetched from Hugging Face ({cause}). Check the name and the "
            f"network, and for a gated model run hf auth login. {repair}"
        ) from None
    return path


def _is_known_to_lack(name: str, file: str, error: Exception) -> bool:
    """A mirror says so with a plain 404. Without a network the cache remembers, and in offline mode it is all."""
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, RemoteEntryNotFoundError)
    return (
        getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404
        or not isinstance(huggingface_hub.try_to_load_from_cache(name, file), str | None)
        or (huggingface_hub.constants.HF_HUB_OFFLINE and file != "config.json" and not file.endswith(".safetensors"))
    )


def _is_whole(weights: Path) -> bool:
    try:
        with safetensors.safe_open(weights, "numpy"):
            return True
    except safetensors.SafetensorError:
        return False

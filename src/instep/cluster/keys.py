"""The secret that the processes of a job share, and the TLS settings that admit only its holders."""

import contextlib
import functools
import json
import os
import secrets
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instep.base.errors import InputError

VARIABLE = "INSTEP_KEY"
_SHORTEST = 32  # characters. Anyone may fetch the certificate, and try guesses against it at leisure.
_MAKE_ONE = "the output of `openssl rand -hex 32`"
_credentials: dict[str, Sequence[str]] = {}


def new_key() -> str:
    """A key that nobody else has."""
    return secrets.token_hex(32)


def job_key() -> str:
    """The key in the variable, or else the one in the user's file, which is made on first use."""
    if VARIABLE in os.environ:
        return _checked(os.environ[VARIABLE], VARIABLE)
    path = key_file()
    try:
        if not path.exists():
            _create(path)
        with path.open(encoding="utf-8", errors="replace") as file:
            mode, text = os.fstat(file.fileno()).st_mode, file.read()
    except OSError as error:
        raise InputError(
            f"The job's key cannot be kept in {path} ({error.strerror}). Set {VARIABLE} to {_MAKE_ONE}, the same for "
            "every process of the job."
        ) from None
    if mode & 0o077:
        raise InputError(f"Other users have access to the job's key. Run: chmod 600 {path}")
    return _checked(text, str(path))


def key_file() -> Path:
    """Where the key is, unless the variable has it."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "instep", "key").absolute()


def how_to_share() -> str:
    """The repair for two hosts whose keys differ."""
    if VARIABLE in os.environ:
        return f"This one's is in {VARIABLE}. Set that variable to the same text on every host."
    path = key_file()
    return (
        f"This one's is in {path}. Copy one host's file to all the others, as with `scp -p {path} HOST:{path}`, or set "
        f"{VARIABLE} to its text on every host."
    )


@functools.cache
def tls_context(key: str, is_server: bool) -> ssl.SSLContext:
    """Mutual TLS 1.3, in which each side shows the key's certificate and trusts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if is_server:
        context.num_tickets = 0
    certificate, private_key, password = credentials(key)
    context.load_verify_locations(cadata=certificate)
    with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads a private key only from a file.
        file.write(certificate + private_key)
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context


def credentials(key: str, known: Sequence[str] = ()) -> Sequence[str]:
    """The key's certificate, its locked private key, and the password of that. A parent may have made them `known`."""
    if key not in _credentials:
        _credentials[key] = known or _derive(key)
    return _credentials[key]


def _derive(key: str) -> tuple[str, str, str]:
    password, script = new_key(), Path(__file__).with_name("certificate.py")
    done = subprocess.run(
        [sys.executable, "-P", script], input=json.dumps([key, password]), stdout=subprocess.PIPE, text=True, check=True
    )
    certificate, private_key = json.loads(done.stdout)
    return certificate, private_key, password


def _create(path: Path) -> None:
    """Of several hosts that share the folder, the first to link its finished file wins, also over NFS."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(new_key(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _checked(text: str, source: str) -> str:
    if len(key := text.strip()) < _SHORTEST:
        raise InputError(
            f"The job's key in {source} has {len(key)} characters, and could be guessed. Give {_SHORTEST} or more "
            f"random ones, such as {_MAKE_ONE}."
        )
    return key

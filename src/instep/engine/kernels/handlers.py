"""Let a compiled program call Python with the addresses of its arrays, through XLA's foreign function interface.

The structures are those of xla/ffi/api/c_api.h. Written with ctypes, they need no compiler and no wheel of our own.
"""

import contextlib
import ctypes
import functools
import platform
import sys
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

_VERSION = (0, 1)
_METADATA, _INTERNAL = 1, 13  # a kind of extension, and an error's code
_HEAD = [("size", c_size_t), ("extension", c_void_p)]
_Environment = ctypes.c_uint32 * 8  # Linux's fenv_t, of which a word has the bits that flush denormals to zero
_FLUSH = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}.get(platform.machine()) if sys.platform == "linux" else None
_handlers: list[Any] = []  # XLA keeps only their addresses.


def _structure(*fields: tuple[str, Any]) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_Version = _structure(*_HEAD, ("major", c_int), ("minor", c_int))
_Metadata = _structure(("size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))
_Extension = _structure(("size", c_size_t), ("kind", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))
_Buffer = _structure(*_HEAD, ("dtype", c_int), ("data", c_void_p))
_Buffers = _structure(*_HEAD, ("count", c_int64), ("kinds", c_void_p), ("items", POINTER(POINTER(_Buffer))))
_Text = _structure(("data", c_void_p), ("length", c_size_t))
_Texts = _structure(
    *_HEAD, ("count", c_int64), ("kinds", c_void_p), ("names", c_void_p), ("items", POINTER(POINTER(_Text)))
)
_Failure = _structure(*_HEAD, ("message", c_char_p), ("code", c_int))
_Future = _structure(*_HEAD, ("future", c_void_p), ("error", c_void_p))
_Api = _structure(
    *_HEAD,
    ("version", _Version),
    ("internal", c_void_p),
    ("fail", ctypes.CFUNCTYPE(c_void_p, POINTER(_Failure))),
    ("others", c_void_p * 12),
    *((name, ctypes.CFUNCTYPE(c_void_p, POINTER(_Future))) for name in ("promise", "fulfil", "reject")),
)
_Frame = _structure(
    ("size", c_size_t),
    ("extension", POINTER(_Extension)),
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("arguments", _Buffers),
    ("results", _Buffers),
    ("attributes", _Texts),
    ("future", c_void_p),
)


def register(name: str, function: Callable[..., None], ends_later: bool = False) -> None:
    """`jax.ffi.ffi_call(name, ...)` with one attribute of text then calls `function(text, addresses)`.

    The addresses are those of the arguments and then of the results. One that `ends_later` also gets a function,
    which any thread then calls with an error or with None. Until then XLA does the work that needs no result.
    """

    def handle(pointer: Any) -> int | None:
        frame = pointer.contents
        if frame.extension and frame.extension.contents.kind == _METADATA:
            metadata = frame.extension.contents.metadata.contents
            (metadata.version.major, metadata.version.minor), metadata.traits = _VERSION, 0
            return None
        try:
            text = frame.attributes.items[0].contents
            addresses = [
                own.items[n].contents.data for own in (frame.arguments, frame.results) for n in range(own.count)
            ]
            function(ctypes.string_at(text.data, text.length), addresses, *([_promise(frame)] if ends_later else ()))
        except BaseException as error:  # ctypes would print it and go on.
            return _error(frame.api.contents, error)
        return None

    _handlers.append(ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))(handle))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_handlers[-1]), platform="cpu")


def _promise(frame: Any) -> Callable[[BaseException | None], None]:
    api, future = _Api.from_buffer_copy(frame.api.contents), _Future(ctypes.sizeof(_Future))
    api.promise(future)
    frame.future = future.future

    def end(error: BaseException | None) -> None:
        future.error = error and _error(api, error)
        with _flushing_denormals():
            (api.fulfil if error is None else api.reject)(future)

    return end


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    """XLA goes on with the program in the thread that ends a call, which must compute as its own threads do.

    Replicas would otherwise differ once a momentum has decayed that far, and be slow from then on.
    """
    if _FLUSH is None:
        yield
        return
    before = _Environment()
    _libm().fegetenv(before)
    flushing = _Environment(*before)
    flushing[_FLUSH[0]] |= _FLUSH[1]
    _libm().fesetenv(flushing)
    try:
        yield
    finally:
        _libm().fesetenv(before)


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _error(api: Any, error: BaseException) -> int:
    return api.fail(_Failure(ctypes.sizeof(_Failure), None, repr(error).encode(), _INTERNAL))  # type: ignore[no-any-return]

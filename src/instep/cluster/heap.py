"""Keep glibc's heap from growing to twice a step's scratch memory, where freed memory stays in the process."""

import collections
import contextlib
import ctypes
import functools
import math
import os
import platform
import resource
import threading
import time
from typing import Any

# XLA frees a step's scratch memory after each step. glibc would hand it back, and fault each page in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 46), "MALLOC_ARENA_MAX": "1"}
# These caches keep the bytes that alignment leaves over, so the next step's request would not fit where the last lay.
# They also spare threads a lock, so a worker with many cores keeps them.
_NO_SMALL_CACHES, _FEW_CORES = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}, 4
_OPTIONS = {"mmap_max": (-4, 0), "trim_threshold": (-1, -1), "arena_max": (-8, 1), "mxfast": (1, 0)}  # mallopt's
_HOLES, _HOLE_BYTES = 16, 8 << 20
_LEAST_GROWTH, _WATCH_SECONDS, _MOST_TRIMS = 16 << 20, 0.05, 4
_keeps_memory = os.environ.get("MALLOC_MMAP_MAX_") == "0"
_tidied_at = 0.0
_fences: list[int] = []
_lock = threading.Lock()


def allocator_settings(cores: int | None = None) -> dict[str, str]:
    """The variables for a new process that computes on the CPU, unless the user has set any such."""
    if any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return {}
    if any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)
    ):
        return {}  # These limits count freed memory that is kept.
    return _KEEP_FREED_MEMORY | (_NO_SMALL_CACHES if cores is not None and cores <= _FEW_CORES else {})


def keep_freed_memory() -> None:
    """Give a process that no launcher has started as much of those settings as can still be set."""
    global _keeps_memory
    if allocator_settings() and (libc := _glibc()) is not None:
        _keeps_memory = all(libc.mallopt(*option) for option in _OPTIONS.values())


def tidy() -> None:
    """After a compilation: give back the compiler's memory, and leave room for small objects.

    Between two steps, a small object could land where the scratch memory was, and the next step would need all of it
    again elsewhere. glibc takes the smallest free chunk that fits, so free chunks that were never touched prevent that.
    """
    global _tidied_at
    if _keeps_memory and (libc := _glibc()) is not None:
        with _lock:
            _tidied_at = time.monotonic()
            _make_holes(libc)
            _start_watching()
        libc.malloc_trim(0)


def after_freeing(size: int) -> None:
    """Give back the temporaries of a large array. Alignment would keep the next such array out of their place."""
    if size >= _HOLE_BYTES and _keeps_memory and (libc := _glibc()) is not None:
        libc.malloc_trim(0)


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="instep-heap", daemon=True).start()


def _watch() -> None:
    """If the scratch memory moves all the same, give back its old place as soon as the process outgrows its peak.

    A pipeline's many arrays leave gaps at each step, which it would fault in again and again. So after a compilation,
    memory is given back only a few times.
    """
    peak, page, times = 0, resource.getpagesize(), collections.deque([-math.inf], maxlen=_MOST_TRIMS)

    def resident() -> int:
        return int(os.pread(status, 64, 0).split()[1]) * page

    with contextlib.suppress(OSError):  # There may be no /proc.
        status = os.open("/proc/self/statm", os.O_RDONLY)
        while True:
            if (before := resident()) > peak + max(_LEAST_GROWTH, peak // 32):
                if times[0] < _tidied_at:
                    _glibc().malloc_trim(0)
                    times.extend([time.monotonic()] * (resident() < before - _LEAST_GROWTH))
                peak = max(peak, resident())
            time.sleep(_WATCH_SECONDS)


def _make_holes(libc: Any) -> None:
    for chunk in _fences:
        libc.free(chunk)
    chunks = sorted(filter(None, (libc.malloc(_HOLE_BYTES) for _ in range(2 * _HOLES))))
    _fences[:] = chunks[1::2]  # They keep the holes from merging.
    for chunk in chunks[::2]:
        libc.free(chunk)


@functools.cache
def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    return libc

"""oneDNN's convolutions and matrix products, through its C interface."""

import contextlib
import ctypes
import functools
import importlib.metadata
import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple, TypeVar
from unittest import mock

from instep.cluster.resources import openmp_threads
from instep.engine.kernels import handlers

import jax

T = TypeVar("T")
_DISTRIBUTION = "onednn-cpu-gomp"
_CPU = _IN_ORDER = _ANY_LAYOUT = _DIRECT = _OWN_SCRATCH = 1
_TRAINING, _NAME, _ARGUMENT = 64, 8, 255
_TYPES = {"bfloat16": 2, "float32": 3}
_SOURCE, _DESTINATION, _WEIGHTS, _SCRATCH, _GRADIENT = 1, 17, 33, 80, 128
_ALIGNMENT, _AVX512, _AVX512_WITH_BFLOAT16 = 64, 0x27, 0xE7
_BLOCK, _IN_BLOCKS = 16, 78  # channels, and the layout nChw16c
TARGET = "instep_onednn"
FORWARD, TO_INPUTS, TO_KERNEL, PRODUCT = "forward", "inputs", "kernel", "product"
# For each kind, the two arrays that it reads and the one that it writes. 0 is the inputs, 1 the kernel, 2 the outputs.
_ROLES = {
    PRODUCT: ((0, _SOURCE), (1, _WEIGHTS), (2, _DESTINATION)),
    FORWARD: ((0, _SOURCE), (1, _WEIGHTS), (2, _DESTINATION)),
    TO_INPUTS: ((2, _GRADIENT + _DESTINATION), (1, _WEIGHTS), (0, _GRADIENT + _SOURCE)),
    TO_KERNEL: ((0, _SOURCE), (2, _GRADIENT + _DESTINATION), (1, _GRADIENT + _WEIGHTS)),
}


class Problem(NamedTuple):
    """A convolution, one of its two gradients, or a product of matrices.

    Dimensions come in oneDNN's order: NCHW, with (G)OIHW for a kernel, or a batch's before the rows and the columns.
    """

    kind: str
    sizes: Sequence[Sequence[int]]  # of the inputs, kernel and outputs
    steps: Sequence[Sequence[int]]  # between their values in memory
    threads: int
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    before: Sequence[int] = ()  # padding
    after: Sequence[int] = ()
    reads: str = "float32"  # the type of both operands
    writes: str = "float32"
    adds: bool = False  # to a third operand, whose memory the result takes. Only `Gemm` can.

    @property
    def types(self) -> list[int]:
        """Of the inputs, kernel and outputs."""
        return [_TYPES[self.writes if array == _ROLES[self.kind][2][0] else self.reads] for array in range(3)]

    def encode(self) -> str:
        return json.dumps(self)


class Unsupported(RuntimeError):
    """oneDNN has refused, or has only its slow reference code."""


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


@functools.cache
def library() -> Any:
    """None where it is not installed, or cannot be loaded for want of libgomp."""
    try:
        files = importlib.metadata.files(_DISTRIBUTION) or ()
        # After a convolution, OpenMP's threads would spin on the cores that XLA's need next.
        with mock.patch.dict(os.environ, GOMP_SPINCOUNT=os.environ.get("GOMP_SPINCOUNT", "2000")):
            loaded = ctypes.CDLL(next(str(file.locate()) for file in files if file.name == "libdnnl.so.3"))
    except (importlib.metadata.PackageNotFoundError, OSError, StopIteration):
        return None
    loaded.dnnl_primitive_desc_query_md.restype = c_void_p
    loaded.dnnl_memory_desc_get_size.restype = c_size_t
    return loaded


class Prepared:
    """A problem, ready to run in this thread. An array that oneDNN wants in another layout is copied to scratch."""

    def __init__(self, problem: Problem) -> None:
        self._threads = problem.threads
        library().omp_set_num_threads(problem.threads)
        self._engine = _make("engine_create", _CPU, c_size_t(0))
        self._stream = _make("stream_create", self._engine, _IN_ORDER)
        self._settings = _make("primitive_attr_create")
        _call("primitive_attr_set_scratchpad_mode", self._settings, _OWN_SCRATCH)
        self.scratch_bytes = _ALIGNMENT
        self._places: list[tuple[c_void_p, int, int]] = []  # a memory, which address it follows, and how far
        self._steps: list[tuple[c_void_p, Any]] = []
        given = list(map(_layout, problem.sizes, problem.types, problem.steps))
        if _is_one_block(problem):  # The same bytes under another name, for which oneDNN has faster code.
            given[0], given[2] = (_tagged(problem.sizes[array], problem.types[array], _IN_BLOCKS) for array in (0, 2))
        description = self._describe_product(given) if problem.kind == PRODUCT else self._describe(problem, given)
        arguments, copies_back = {}, []
        for position, (array, role) in enumerate(_ROLES[problem.kind]):
            own, wanted = self._memory(given[array], position), _wanted(description, role)
            arguments[role] = own if library().dnnl_memory_desc_equal(given[array], wanted) else self._scratch(wanted)
            if arguments[role] is not own:
                ends = [(given[array], own), (wanted, arguments[role])]
                copies_back.append(ends[::-1]) if position == 2 else self._add_copy(*ends)
        self._add_step(description, arguments)
        for ends in copies_back:
            self._add_copy(*ends)

    def run(self, addresses: Sequence[int]) -> None:
        library().omp_set_num_threads(self._threads)
        starts = [*addresses[:3], -(-addresses[3] // _ALIGNMENT) * _ALIGNMENT]
        for memory, position, offset in self._places:
            _call("memory_set_data_handle", memory, c_void_p(starts[position] + offset))
        for primitive, arguments in self._steps:
            _call("primitive_execute", primitive, self._stream, len(arguments), arguments)

    def _describe(self, problem: Problem, given: list[c_void_p]) -> c_void_p:
        free = [_tagged(*array, _ANY_LAYOUT) for array in zip(problem.sizes, problem.types, strict=True)]
        gaps = [n - 1 for n in problem.dilations]
        window = list(map(_numbers, (problem.strides, gaps, problem.before, problem.after)))
        hint = [_tagged(sizes, _TYPES[problem.reads], _ANY_LAYOUT) for sizes in problem.sizes]
        hint.insert(2, c_void_p())
        choices = [(given[0], given[2]), (free[0], free[2])]
        # With few channels, a kernel's gradient is faster in oneDNN's own layout, even with the copies.
        inputs_size, kernel_size, _ = problem.sizes
        is_narrow = len(kernel_size) == len(inputs_size) and 8 <= kernel_size[1] <= 16 and max(kernel_size[2:]) > 1
        prefers_free = problem.kind == TO_KERNEL and is_narrow and problem.reads == "float32"
        for inputs, outputs in choices[prefers_free and max(problem.strides) == 1 :]:
            start, arrays = (self._engine, _DIRECT), (inputs, free[1], None, outputs, *window)
            forward = arrays if problem.kind == FORWARD or problem.reads == problem.writes else (*hint, *window)
            found = _make(_creator("forward"), self._engine, _TRAINING, _DIRECT, *forward, self._settings)
            if problem.kind == TO_INPUTS:
                found = _make(_creator("backward_data"), *start, *arrays[:2], *arrays[3:], found, self._settings)
            elif problem.kind == TO_KERNEL:
                found = _make(_creator("backward_weights"), *start, *arrays, found, self._settings)
            if _is_fast(found):
                return found
        raise Unsupported("oneDNN has only its reference code for this convolution.")

    def _describe_product(self, given: list[c_void_p]) -> c_void_p:
        found = _make("matmul_primitive_desc_create", self._engine, *given[:2], None, given[2], self._settings)
        if not _is_fast(found):
            raise Unsupported("oneDNN has only its reference code for this product.")
        return found

    def _memory(self, layout: c_void_p, position: int, offset: int = 0) -> c_void_p:
        self._places.append((memory := _make("memory_create", layout, self._engine, None), position, offset))
        return memory

    def _scratch(self, layout: c_void_p) -> c_void_p:
        offset = self.scratch_bytes - _ALIGNMENT
        self.scratch_bytes += -(-library().dnnl_memory_desc_get_size(layout) // _ALIGNMENT) * _ALIGNMENT
        return self._memory(layout, 3, offset)

    def _add_copy(self, source: tuple[c_void_p, c_void_p], target: tuple[c_void_p, c_void_p]) -> None:
        ends = (source[0], self._engine, target[0], self._engine)
        description = _make("reorder_primitive_desc_create", *ends, self._settings)
        self._add_step(description, {_SOURCE: source[1], _DESTINATION: target[1]})

    def _add_step(self, description: c_void_p, arguments: dict[int, c_void_p]) -> None:
        if library().dnnl_memory_desc_get_size(scratch := _wanted(description, _SCRATCH)):
            arguments[_SCRATCH] = self._scratch(scratch)
        listed = (_Argument * len(arguments))(*(_Argument(*pair) for pair in arguments.items()))
        self._steps.append((_make("primitive_create", description), listed))


class Gemm:
    """A product of float32 matrices through oneDNN's BLAS call, which is faster unless the right one is transposed."""

    scratch_bytes = _ALIGNMENT

    def __init__(self, problem: Problem) -> None:
        ((rows, depth), _, (_, columns)), (left, right, out) = problem.sizes, problem.steps
        self._threads, self._steps = problem.threads, [c_int64(own) for own in (max(left), right[0], out[0])]
        kinds = (ctypes.c_char(kind) for kind in (b"N" if left[1] == 1 else b"T", b"N"))
        self._kept = ctypes.c_float(problem.adds)
        self._start = (*kinds, *map(c_int64, (rows, columns, depth)), ctypes.c_float(1))

    @staticmethod
    def serves(problem: Problem) -> bool:
        is_plain = (
            problem.kind == PRODUCT and len(problem.sizes[0]) == 2 and problem.reads == problem.writes == "float32"
        )
        return is_plain and problem.steps[1][1] == 1

    def run(self, addresses: Sequence[int]) -> None:
        library().omp_set_num_threads(self._threads)
        left, right, out = zip(map(c_void_p, addresses), self._steps, strict=False)
        _call("sgemm", *self._start, *left, *right, self._kept, *out)


_ready: dict[tuple[int, bytes], Prepared | Gemm] = {}


def threads_for(devices: int) -> int:
    """The threads for one operation, where that many devices share this process."""
    return max(1, openmp_threads() // devices)


def has_bfloat16() -> bool:
    """Whether the processor multiplies that type itself."""
    return bool(library()) and _has(_AVX512_WITH_BFLOAT16)


def call(problem: Problem, shape: Sequence[int], reads: Any, writes: Any) -> Callable[..., Any] | None:
    """A function from two operands of one type to a result of another. None if oneDNN cannot do the problem well.

    Sums are taken in float32. So is the rest, unless the operands are bfloat16 and the processor has that.
    """
    if problem.adds and not Gemm.serves(problem):
        return None
    narrow = [problem._replace(reads="bfloat16", writes="bfloat16" if writes == "bfloat16" else "float32")]
    for own in [*narrow * (reads == "bfloat16" and has_bfloat16()), problem]:
        with contextlib.suppress(Unsupported):
            scratch = _in_a_runner(own.threads, functools.partial(_prepared, own.encode().encode())).scratch_bytes
            return functools.partial(_bind, own, shape, scratch, writes)
    return None


def _bind(problem: Problem, shape: Sequence[int], scratch: int, dtype: Any, *operands: Any) -> Any:
    results = (jax.ShapeDtypeStruct(shape, problem.writes), jax.ShapeDtypeStruct((scratch,), "uint8"))
    cast = [operand.astype(problem.reads) for operand in operands]
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases={2: 0} if problem.adds else None)(
        *cast, problem=problem.encode()
    )[0].astype(dtype)


def _run(problem: bytes, addresses: Sequence[int]) -> None:
    """Compute an encoded problem. The addresses are those of the two operands, the result and the scratch."""
    if (threads := _threads_of(problem)) == 1:
        _prepared(problem).run(addresses)
    else:
        _in_a_runner(threads, lambda: _prepared(problem).run(addresses))


def _in_a_runner(threads: int, work: Callable[[], T]) -> T:
    """OpenMP keeps a team for each thread that calls it, and XLA calls from any of its own. So a few make the calls."""
    if not threading.main_thread().is_alive():  # Python has closed the pools.
        return work()
    return _runners(threads).submit(work).result()


@functools.cache
def _runners(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, openmp_threads() // threads), "instep-onednn")


@functools.cache
def _threads_of(problem: bytes) -> int:
    return Problem(*json.loads(problem)).threads


def _prepared(problem: bytes) -> Prepared | Gemm:
    """Each thread has its own, since it holds the addresses of a run."""
    key = (threading.get_ident(), problem)
    if key not in _ready:
        own = Problem(*json.loads(problem))
        _ready[key] = (Gemm if Gemm.serves(own) else Prepared)(own)
    return _ready[key]


def _is_one_block(problem: Problem) -> bool:
    """Whether it is a gradient between images whose channels come last and just fill one of AVX-512's registers."""
    if problem.kind not in (TO_INPUTS, TO_KERNEL) or len(problem.sizes[1]) != 4 or len(problem.sizes[0]) != 4:
        return False
    images = [(problem.sizes[array], list(problem.steps[array])) for array in (0, 2)]
    is_dense = all(c == _BLOCK and steps == [h * w * c, 1, w * c, c] for (_, c, h, w), steps in images)
    return is_dense and problem.reads == "float32" and _has(_AVX512)


def _has(instructions: int) -> bool:
    return bool(library().dnnl_get_effective_cpu_isa() & instructions == instructions)


def _is_fast(description: c_void_p) -> bool:
    _call("primitive_desc_query", description, _NAME, 0, byref(name := ctypes.c_char_p()))
    return not (name.value or b"").startswith(b"ref")


def _creator(kind: str) -> str:
    return f"convolution_{kind}_primitive_desc_create"


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"dnnl_{name}")(*arguments):
        raise Unsupported(f"dnnl_{name} has failed with status {status}.")


def _make(name: str, *arguments: Any) -> c_void_p:
    _call(name, byref(made := c_void_p()), *arguments)
    return made


def _numbers(values: Sequence[int]) -> Any:
    return (c_int64 * 12)(*values)


def _tagged(sizes: Sequence[int], dtype: int, tag: int) -> c_void_p:
    return _make("memory_desc_create_with_tag", len(sizes), _numbers(sizes), dtype, tag)


def _layout(sizes: Sequence[int], dtype: int, steps: Sequence[int]) -> c_void_p:
    return _make("memory_desc_create_with_strides", len(sizes), _numbers(sizes), dtype, _numbers(steps))


def _wanted(description: c_void_p, role: int) -> c_void_p:
    return c_void_p(library().dnnl_primitive_desc_query_md(description, _ARGUMENT, role))


handlers.register(TARGET, _run)

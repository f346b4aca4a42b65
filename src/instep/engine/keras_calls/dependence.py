"""How each value of a trace depends on the rows of a batch, where the trace has a symbol for their number.

Whatever is not known to be harmless counts as `MIXED`, so a gap in these rules costs speed and never a wrong number.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Operation, loop_counts

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

(ROW_COUNT,) = jax.export.symbolic_shape("rows")


class Kind(enum.Enum):
    """What a replica gets when it computes a value from its own rows alone."""

    ZERO = enum.auto()
    SHARED = enum.auto()  # the value itself, which has nothing to do with the rows
    ROWS = enum.auto()  # its own rows of the value
    INDEX = enum.auto()  # the numbers of its rows, counted from its own first
    NEVER = enum.auto()  # whether those are negative
    COUNT = enum.auto()  # a `SUM` of constants
    SUM = enum.auto()  # its part of a sum over the replicas
    MEAN = enum.auto()  # its term of a mean over the replicas, weighted by their rows
    MIXED = enum.auto()  # something else


class Total(NamedTuple):
    """The value of a variable to which the replicas add, with any `SUM` added."""

    variable: int


class BackwardMixing(Exception):
    """A custom gradient joins the rows."""


AnyKind = Kind | Total
_FIXED = (Kind.ZERO, Kind.SHARED)
_SUMS = (Kind.SUM, Kind.COUNT)

ELEMENTWISE = set(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg
    nextafter not optimization_barrier or polygamma population_count pow real reduce_precision rem round rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor zeta lt_to le_to eq_to acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd
    igamma_grad_a log2 log2p1 mulhi one_minus_square polynomial random_gamma_grad regularized_incomplete_beta sinpi
    tanpi instep_reshard""".split()  # noqa: SIM905
)
# These move a dimension, or add or drop others. The symbol shows where it goes.
_MOVING = {"broadcast_in_dim", "transpose", "squeeze", "stack"}
# These act along the dimensions that a parameter names, and alike for each position of the others.
ALONG = {
    **dict.fromkeys(["argmax", "argmin", *(f"reduce_{how}" for how in "sum max min prod and or xor".split())], "axes"),  # noqa: SIM905
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split", "top_k", "unstack"], "axis"),
    "concatenate": "dimension",
    "sort": "dimension",
    "rev": "dimensions",
}
OF_MATRICES = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
_COPIES = {"convert_element_type", "copy", "stop_gradient", "reshape", "broadcast_in_dim", "squeeze"}
_LINEAR = {*_COPIES, "transpose", "slice", "dynamic_slice", "gather", "rev", "split", "neg", "cumsum", "reduce_sum"}
_JOINING = {"add", "add_any", "sub", "concatenate", "stack", "pad"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}


def row_dimensions(shape: Sequence[Any]) -> list[int]:
    """The dimensions whose size depends on the number of rows."""
    return [dimension for dimension, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]


def per_row(size: Any) -> int | None:
    """How many entries of a dimension each row has, unless the size is no multiple of the number of rows."""
    each = size // ROW_COUNT
    return int(each) if not jax.export.is_symbolic_dim(each) and each * ROW_COUNT == size else None


def concrete(shape: Sequence[Any], rows: int) -> tuple[int, ...]:
    """The shape for so many rows."""
    return tuple((per_row(size) or 0) * rows if jax.export.is_symbolic_dim(size) else size for size in shape)


def symbolic(shape: Sequence[Any], count: Any) -> tuple[Any, ...]:
    """The reverse of `concrete`, for a number of rows that divides no other dimension."""
    if count is ROW_COUNT:
        return tuple(shape)
    return tuple(size // count * ROW_COUNT if size and not size % count else size for size in shape)


def times_the_rows(constant: Any, count: Any) -> int:
    """What multiple of the `count` that stands for the symbol a constant is, or else 0."""
    is_number = count is not ROW_COUNT and not np.ndim(constant) and np.asarray(constant).dtype.kind in "iuf"
    return int(constant) // count if is_number and 0 < constant < 2**24 and not float(constant) % count else 0


def plain_kind(shape: Sequence[Any]) -> Kind:
    """The kind of a value that is right: its rows, or all of it. It is `MIXED` if it cannot be cut by rows."""
    found = row_dimensions(shape)
    if not found:
        return Kind.SHARED
    return Kind.ROWS if len(found) == 1 and per_row(shape[found[0]]) else Kind.MIXED


class Dependence:
    """The kinds of the values of a trace for `count` rows, found one equation after another.

    If it `forgives`, each mixed value counts as right, so that a kind tells only how a value's computation ends.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        kinds: Sequence[AnyKind],
        count: Any,
        adds_anything: bool = False,
        forgives: bool = False,
    ) -> None:
        self._count, self._forgives = count, forgives
        self.kinds: dict[Any, AnyKind] = dict(zip(inputs, kinds, strict=True))
        self._adds_anything = adds_anything  # With no rows at all, each replica's update counts as one.
        self._index_columns: dict[Any, int] = {}

    def of(self, atom: Any) -> AnyKind:
        """The kind of an equation's input. What no equation has made is a constant."""
        if isinstance(atom, core.Literal):
            return (
                Kind.COUNT if times_the_rows(atom.val, self._count) else Kind.SHARED if np.any(atom.val) else Kind.ZERO
            )
        return self.kinds.get(atom, Kind.SHARED)

    def follow(self, equation: Any) -> None:
        """Find the kinds of an equation's outputs."""
        name, kinds = equation.primitive.name, list(map(self.of, equation.invars))
        if name in _CALLS:
            params = equation.params
            found = self._through(params.get("jaxpr") or params["call_jaxpr"], kinds)
            if name == "custom_vjp_call" and Kind.ROWS in found and not self._forgives:
                self._check_backward(equation)
        elif name in ("scan", "while", "cond"):
            found = self._control(equation, kinds)
        else:
            found = [self._simple(equation, kinds)] * len(equation.outvars)
        for output, kind in zip(equation.outvars, found, strict=True):
            plain = plain_kind(self._shape(output))
            if plain is not Kind.SHARED and kind not in (Kind.INDEX, Kind.NEVER):
                kind = plain if kind in (*_FIXED, Kind.ROWS) else Kind.MIXED
            kind = Kind.MIXED if plain is Kind.SHARED and kind is Kind.ROWS else kind
            self.kinds[output] = plain if self._forgives and kind is Kind.MIXED else kind

    def _check_backward(self, equation: Any) -> None:
        def backward(*values: Any) -> list[Any]:
            results, pull_back = jax.vjp(Operation(equation, [], []).apply, *values)
            return [own for own in pull_back(results) if row_dimensions(symbolic(own.shape, self._count))]

        try:
            jaxpr = jax.make_jaxpr(backward)(*(atom.aval for atom in equation.invars)).jaxpr
        except Exception:  # It has no gradient to take.
            return
        inner = Dependence(jaxpr.invars, [plain_kind(self._shape(atom)) for atom in jaxpr.invars], self._count)
        for step in jaxpr.eqns:
            inner.follow(step)
        # An operation that is merely unknown leaves no value without rows that is mixed.
        has_joined = any(kind is Kind.MIXED and not row_dimensions(self._shape(v)) for v, kind in inner.kinds.items())
        if (has_joined or Kind.SUM in inner.kinds.values()) and Kind.MIXED in map(inner.of, jaxpr.outvars):
            raise BackwardMixing

    def _through(self, traced: Any, kinds: Sequence[AnyKind]) -> list[AnyKind]:
        jaxpr = getattr(traced, "jaxpr", traced)
        inner = Dependence(jaxpr.invars, kinds, self._count, self._adds_anything, self._forgives)
        for equation in jaxpr.eqns:
            inner.follow(equation)
        # An index vector's columns are known only in the trace that made it.
        return [Kind.MIXED if atom in list(inner._index_columns) else inner.of(atom) for atom in jaxpr.outvars]

    def _control(self, equation: Any, kinds: list[AnyKind]) -> list[AnyKind]:
        name, params, mixed = equation.primitive.name, equation.params, [Kind.MIXED] * len(equation.outvars)
        if name == "cond":
            branches = [self._through(branch, kinds[1:]) for branch in params["branches"]]
            return list(map(_either, *branches)) if kinds[0] in _FIXED else list(mixed)
        if name == "scan":
            constants, carried = loop_counts(params)
            if row_dimensions(
                symbolic([params["length"]], self._count)
            ):  # It maps the rows, unless it carries something.
                is_map = not carried and set(kinds[:constants]) <= set(_FIXED) and set(kinds[constants:]) == {Kind.ROWS}
                return [Kind.ROWS] * len(mixed) if is_map else list(mixed)
            return self._loop(params["jaxpr"], kinds, constants, carried)
        first, body = params["cond_nconsts"], params["body_nconsts"]
        found = self._loop(params["body_jaxpr"], kinds[first:], body, len(equation.outvars))
        return found if self._through(params["cond_jaxpr"], kinds[:first] + found)[0] in _FIXED else list(mixed)

    def _loop(self, body: Any, kinds: list[AnyKind], start: int, count: int) -> list[AnyKind]:
        while True:
            found = self._through(body, kinds)
            carried = list(map(_either, kinds[start : start + count], found))
            if carried == kinds[start : start + count]:
                return carried + found[count:]
            kinds = [*kinds[:start], *carried, *kinds[start + count :]]

    def _simple(self, equation: Any, kinds: list[AnyKind]) -> AnyKind:
        name, params = equation.primitive.name, equation.params
        shapes = list(map(self._shape, equation.invars))
        if name == "dim_as_value":
            return Kind.COUNT if per_row(params["dim"]) else Kind.MIXED
        if name == "iota":
            return (
                Kind.INDEX if params["dimension"] in row_dimensions(self._shape(equation.outvars[0])) else Kind.SHARED
            )
        if Kind.INDEX in kinds or Kind.NEVER in kinds:
            return self._of_indices(equation, kinds)
        if not any(map(row_dimensions, (*shapes, *map(self._shape, equation.outvars)))):
            return self._without_rows(equation, kinds)
        if name in ("dynamic_slice", "dynamic_update_slice") and row_dimensions(shapes[0]):
            # A slice that takes all rows starts at 0, whatever is asked.
            del kinds[len(kinds) - len(shapes[0]) + row_dimensions(shapes[0])[0]]
        if not all(kind in (*_FIXED, Kind.ROWS) for kind in kinds):
            return Kind.MIXED
        if not row_dimensions(self._shape(equation.outvars[0]) if equation.outvars else ()):
            is_sum = name in ("reduce_sum", "dot_general") or (name == "scatter-add" and kinds[0] is Kind.ZERO)
            return Kind.SUM if is_sum else Kind.MIXED
        return Kind.ROWS if _keeps_rows_apart(name, params, shapes, self._shape(equation.outvars[0])) else Kind.MIXED

    def _of_indices(self, equation: Any, kinds: list[AnyKind]) -> AnyKind:
        """Follow `x[arange(len(x)), chosen]`, which takes something from each row."""
        name, params, inputs, output = equation.primitive.name, equation.params, equation.invars, equation.outvars[0]
        columns = [
            self._index_columns.get(atom) for atom, kind in zip(inputs, kinds, strict=True) if kind is Kind.INDEX
        ]
        if name == "gather" and kinds == [Kind.ROWS, Kind.INDEX] and columns[0] is not None:
            (dimension,), numbers = row_dimensions(self._shape(inputs[0])), params["dimension_numbers"]
            is_own = numbers.start_index_map[columns[0]] == dimension and params["slice_sizes"][dimension] == 1
            return Kind.ROWS if is_own and self._shape(inputs[0])[dimension] in self._shape(inputs[1]) else Kind.MIXED
        if any(column is not None for column in columns):
            return Kind.MIXED
        is_vector = name == "concatenate" and self._shape(output)[params["dimension"] :] == (len(inputs),)
        if is_vector and kinds.count(Kind.INDEX) == 1 and set(kinds) == {Kind.INDEX, Kind.ROWS}:
            self._index_columns[output] = kinds.index(Kind.INDEX)
            return Kind.INDEX
        if name in ("mul", "add") and kinds[1] is Kind.INDEX and isinstance(inputs[0], core.Literal):
            return Kind.INDEX if inputs[0].val == (name == "mul") else Kind.MIXED  # as `arange` has its step and start
        if name == "lt" and kinds == [Kind.INDEX, Kind.ZERO]:
            return Kind.NEVER
        if name == "select_n" and kinds[0] is Kind.NEVER:
            return kinds[1]
        return kinds[0] if name in ("broadcast_in_dim", "convert_element_type") else Kind.MIXED

    def _without_rows(self, equation: Any, kinds: list[AnyKind]) -> AnyKind:
        name = equation.primitive.name
        if all(kind in _FIXED for kind in kinds):
            return Kind.ZERO if name in _COPIES and kinds[0] is Kind.ZERO else Kind.SHARED
        first, rest = kinds[0], kinds[1:]
        if Kind.MIXED in kinds or (name == "convert_element_type" and _rounds(equation)):
            return Kind.MIXED
        if any(isinstance(kind, Total) for kind in kinds):
            return self._of_total(equation, kinds)
        is_copy = name == "reduce_prod" and math.prod(self._shape(equation.invars[0])) == 1
        if (name in _LINEAR or is_copy) and all(kind in _FIXED for kind in rest):
            return first
        if name == "select_n" and first in _FIXED:
            return _either(*rest)
        if name in _JOINING:
            return Kind.MEAN if set(kinds) <= {*_FIXED, Kind.MEAN} else _either(*kinds)
        if name in ("mul", "dot_general"):
            others = [kind for kind in kinds if kind not in _FIXED]
            return others[0] if len(others) == 1 else Kind.SUM if set(kinds) == {Kind.MEAN, Kind.COUNT} else Kind.MIXED
        if name == "div" and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact):
            return first if rest[0] in _FIXED else Kind.MEAN if kinds == [Kind.SUM, Kind.COUNT] else Kind.MIXED
        return Kind.MIXED

    def _of_total(self, equation: Any, kinds: list[AnyKind]) -> AnyKind:
        name = equation.primitive.name
        if name in _COPIES and self._shape(equation.invars[0]) == self._shape(equation.outvars[0]):
            return kinds[0]
        if name in ("add", "sub"):
            total, term = kinds if name == "sub" or isinstance(kinds[0], Total) else kinds[::-1]
            if isinstance(total, Total) and (term in (Kind.ZERO, *_SUMS) or (self._adds_anything and term in _FIXED)):
                return total
        return Kind.MIXED

    def _shape(self, atom: Any) -> tuple[Any, ...]:
        return symbolic(getattr(atom.aval, "shape", ()), self._count)


def _either(*kinds: AnyKind) -> AnyKind:
    """The kind of a value that may be any one of these."""
    others = set(kinds) - {Kind.ZERO}
    if len(others) <= 1:
        kind = next(iter(others), Kind.ZERO)
        return Kind.MIXED if isinstance(kind, Total) and Kind.ZERO in kinds else kind
    return Kind.SUM if others == set(_SUMS) else Kind.MEAN if others == {Kind.SHARED, Kind.MEAN} else Kind.MIXED


def _keeps_rows_apart(name: str, params: dict[str, Any], shapes: list[tuple[Any, ...]], result: Sequence[Any]) -> bool:
    """Whether each row of an operation's result comes from the same row of its operands."""
    if name in ELEMENTWISE or name in _MOVING:
        return True
    at = [next(iter(row_dimensions(shape)), None) for shape in shapes]
    out = row_dimensions(result)[0]
    if not shapes or any(d is not None and shape[d] != result[out] for shape, d in zip(shapes, at, strict=True)):
        return name == "reshape" and at[0] is not None and math.prod(shapes[0][: at[0]]) == math.prod(result[:out])
    if name in ALONG:
        return not set(at) & {axis % len(shapes[0]) for axis in jax.tree.leaves(params.get(ALONG[name], -1))}
    if name in OF_MATRICES:
        return out < len(shapes[0]) - 2
    if name.startswith(("reduce_window", "select_and_")):
        return params["window_dimensions"][out] == 1 and tuple(params["padding"][out]) == (0, 0)
    if name.startswith("scatter"):
        numbers = params["dimension_numbers"]
        is_window = at[1] is None and at[0] not in numbers.inserted_window_dims
        return at[2] is not None and (at[0] in numbers.operand_batching_dims or is_window)
    rules: dict[str, Callable[[], bool]] = {
        "reshape": lambda: not params["dimensions"] and math.prod(shapes[0][: at[0]]) == math.prod(result[:out]),
        "dot_general": lambda: all(d not in own for d, own in zip(at, params["dimension_numbers"][0], strict=True)),
        "conv_general_dilated": lambda: at == [params["dimension_numbers"].lhs_spec[0], None],
        "gather": lambda: at[1] is None or at[0] is None or at[0] in params["dimension_numbers"].operand_batching_dims,
        "pad": lambda: tuple(params["padding_config"][out]) == (0, 0, 0),
        "fft": lambda: out < len(result) - len(params["fft_lengths"]),
        "dynamic_update_slice": lambda: at[1] == out,
        **dict.fromkeys(["slice", "dynamic_slice", "tile"], lambda: True),
    }
    return name in rules and rules[name]()


def _rounds(conversion: Any) -> bool:
    before, after = conversion.invars[0].aval.dtype, conversion.outvars[0].aval.dtype
    return bool(after == np.bool_ or (jnp.issubdtype(before, jnp.inexact) and not jnp.issubdtype(after, jnp.inexact)))

"""Follow gradients that are sums over the replicas already, since a ported program may still add them up.

A trace shows where each array comes from. Eager operations are watched, from a replica's first gradient on.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.errors import InputError
from instep.engine.replicas.backend import CollectiveBackend

import jax
import jax.numpy as jnp
import numpy as np

_Marks = weakref.WeakValueDictionary[int, Any]
_summed: _Marks = weakref.WeakValueDictionary()
_derived: _Marks = weakref.WeakValueDictionary()  # eagerly, from those
_rescaled: _Marks = weakref.WeakValueDictionary()  # eagerly, from those and single numbers alone
_assigned: _Marks = weakref.WeakValueDictionary()  # to a variable: a weight is no gradient, though it follows from one


def mark_summed(gradients: Iterable[Any]) -> None:
    """Remember that these arrays are sums over the replicas."""
    _summed.update((id(gradient), gradient) for gradient in gradients)


def mark_assigned(value: Any) -> None:
    """Remember that this array is a variable's value."""
    if jax_tracing.is_traced(value) or _has(_derived, value):
        _assigned[id(value)] = value


def mark_derived(value: Any, is_rescaled: bool) -> None:
    """Remember that the arrays in `value` follow from summed gradients, perhaps by single numbers alone."""
    for marks in (_derived, _rescaled)[: 1 + is_rescaled]:
        marks.update((id(leaf), leaf) for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array))


def is_summed(value: Any) -> bool:
    """Whether `mark_summed` has seen this array."""
    return _has(_summed, value)


def follows_from_summed(value: Any) -> bool:
    """Whether `value` is a summed gradient, or was computed from one, as by clipping or scaling."""
    value = jax_tracing.primal(value)
    if not jax_tracing.is_traced(value):
        return is_marked(value)
    return any(map(is_marked, _ends(value, lambda own: not _is_real(own))))


def is_gradient(value: Any, backend: CollectiveBackend) -> bool:
    """Whether `value` follows from summed gradients, and is not known to have taken in a replica's own rows."""
    return follows_from_summed(value) and (is_rescaled(value) or backend.fingerprint(value) is not None)


def is_rescaled(value: Any) -> bool:
    """Whether the array was computed from summed gradients and single numbers alone, which may be a replica's own."""
    value = jax_tracing.primal(value)
    if not getattr(value, "ndim", 0) or not _is_real(value):
        return False
    if not jax_tracing.is_traced(value):
        return is_summed(value) or (_has(_rescaled, value) and not _has(_assigned, value))
    arrays = [own for own in _ends(value, lambda own: not own.ndim) if own.ndim]
    return bool(arrays) and all(map(is_marked, arrays))


def _ends(value: Any, is_an_end: Callable[[Any], bool]) -> list[Any]:
    """The traced arrays that `value` comes from, as far back as a variable, a collective or a replica's argument."""

    def stops_at(own: Any, made_by: str) -> bool:
        return not made_by or made_by.startswith("instep_") or is_marked(own) or _has(_assigned, own) or is_an_end(own)

    return [own for own, made_by in jax_tracing.ancestry(value, stops_at) if stops_at(own, made_by)]


def _is_real(array: Any) -> bool:
    """A count or a comparison is no gradient, whatever it was made from."""
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def watch() -> None:
    """Follow the eager operations of this replica from here on."""
    if jax_tracing.current_trace() is jax_tracing.EAGER:
        jax_tracing.enter_trace(_WATCHING)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A block whose results are no gradients, such as an optimizer's or a layer's."""
    with (
        jax_tracing.use_trace(jax_tracing.EAGER)
        if jax_tracing.current_trace() is _WATCHING
        else contextlib.nullcontext()
    ):
        yield


def second_sum() -> InputError:
    """The error for a sum that would multiply gradients by the number of replicas."""
    return InputError(
        "These gradients, or those from which this value was computed, are already summed over the replicas. Leave "
        "this sum out, or ask for each replica's own with instep.value_and_grad(..., reduce=False)."
    )


def _has(marks: _Marks, value: Any) -> bool:
    return marks.get(id(value), marks) is value


def is_marked(value: Any) -> bool:
    """Whether this very array is known to be a summed gradient, or to follow from one."""
    return _has(_summed, value) or (_has(_derived, value) and not _has(_assigned, value))


def resembles_summed(value: Any) -> bool:
    """Whether it is a NumPy array, of which no operation was seen, with the signs of a summed gradient."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size or value.min() == value.max():
        return False
    alike = (own for own in list(_summed.values()) if isinstance(own, jax.Array) and own.shape == value.shape)
    return any(np.array_equal(np.sign(value), np.sign(own)) for own in alike if not jax_tracing.is_traced(own))


def _hear(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    if any(is_marked(own) or resembles_summed(own) for own in inputs):
        _derived.update((id(output), output) for output in outputs if _is_real(output))
        if all(is_rescaled(own) for own in inputs if np.ndim(own)):
            _rescaled.update((id(output), output) for output in outputs)


_WATCHING = jax_tracing.watching_trace(_hear)

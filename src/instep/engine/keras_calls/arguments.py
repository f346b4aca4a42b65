"""The arrays among the arguments or the results of a call of a Keras object, and their rows."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import keras_state
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.threads import ReplicaThread

import jax
import jax.numpy as jnp
import keras
import numpy as np


class Nest:
    """A structure of values. `arrays` lists its arrays, and then the masks that Keras has attached to them."""

    def __init__(self, value: Any) -> None:
        self.value, self._leaves = value, keras.tree.flatten(value)
        self._places = [index for index, leaf in enumerate(self._leaves) if is_array(leaf)]
        own = [self._leaves[index] for index in self._places]
        masks = list(map(keras_state.mask_of, own))
        self._masked = [index for index, mask in enumerate(masks) if is_array(mask)]
        self.arrays: list[Any] = own + [masks[index] for index in self._masked]

    @property
    def others(self) -> list[Any]:
        """The leaves that are no arrays."""
        return [leaf for leaf in self._leaves if not is_array(leaf)]

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        """The structure, with these in place of `arrays`."""
        leaves = list(self._leaves)
        for index, array in zip(self._places, arrays, strict=False):
            leaves[index] = array
        for index, mask in zip(self._masked, arrays[len(self._places) :], strict=True):
            keras_state.set_mask(arrays[index], mask)
        return keras.tree.pack_sequence_as(self.value, leaves)

    def without_arrays(self) -> "Nest":
        """The same, but it keeps no array alive."""
        return Nest(self.with_arrays([np.zeros(()).view(_Blank) for _ in self.arrays]))

    def layout(self) -> Hashable:
        """Where the arrays and their masks are."""
        return str(keras.tree.map_structure(lambda _: 0, self.value)), tuple(self._places), tuple(self._masked)


class _Blank(np.ndarray):
    """NumPy's own arrays take no attribute, and so no mask."""


class Rows(NamedTuple):
    """How a call's arrays are spread over the replicas."""

    dimensions: tuple[int | None, ...]  # for each array, the one that runs over rows, unless all replicas share it
    counts: tuple[int, ...]  # of rows, on each replica

    @property
    def are_shared(self) -> bool:
        """Whether no array holds rows."""
        return all(dimension is None for dimension in self.dimensions)

    def share(self, thread: ReplicaThread) -> float:
        """This replica's fraction of the rows."""
        return thread.share if self.are_shared else self.counts[thread.ids[0]] / max(sum(self.counts), 1)

    def start(self, thread: ReplicaThread, per_row: int = 1) -> Any:
        """The position of this replica's first entry in a dimension of the whole batch."""
        starts = np.array([0, *itertools.accumulate(self.counts)], "int32") * per_row
        return jnp.asarray(starts)[thread.backend.replica_id(thread.ids)]

    def own(self, thread: ReplicaThread, whole: Any, dimension: int) -> Any:
        """This replica's rows of an array of the whole batch."""
        per_row = whole.shape[dimension] // max(sum(self.counts), 1)
        size = self.counts[thread.ids[0]] * per_row
        return jax.lax.dynamic_slice_in_dim(whole, self.start(thread, per_row), size, dimension)

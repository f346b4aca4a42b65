"""Some rows of an array."""

from collections.abc import Sequence
from typing import Any

from instep.base.errors import InputError

import jax
import jax.numpy as jnp


@jax.tree_util.register_pytree_node_class
class IndexedSlices:
    """An array of `dense_shape` that is zero except that row `indices[i]` has `values[i]` added to it."""

    def __init__(self, values: Any, indices: Any, dense_shape: Sequence[int] | None = None) -> None:
        self.values, self.indices = jnp.asarray(values), jnp.asarray(indices)
        if not self.indices.size:
            self.indices = self.indices.astype("int32")
        if self.indices.shape != self.values.shape[:1] or not jnp.issubdtype(self.indices.dtype, jnp.integer):
            raise InputError(
                f"IndexedSlices got values of shape {self.values.shape} and {self.indices.dtype} indices of shape "
                f"{self.indices.shape}. Give one whole number for each row of the values."
            )
        self.dense_shape = None if dense_shape is None else tuple(int(size) for size in dense_shape)

    @property
    def dtype(self) -> Any:
        """The type of the values."""
        return self.values.dtype

    def to_dense(self) -> jax.Array:
        """The whole array."""
        if self.dense_shape is None:
            raise InputError("These IndexedSlices must become an array, and have no dense_shape. Give them one.")
        return jnp.zeros(self.dense_shape, self.dtype).at[self.indices].add(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.to_dense().__array__(dtype, copy=copy)

    def __repr__(self) -> str:
        return f"IndexedSlices(values={self.values}, indices={self.indices}, dense_shape={self.dense_shape})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], Any]:
        return (self.values, self.indices), self.dense_shape

    @classmethod
    def tree_unflatten(cls, dense_shape: Any, arrays: Sequence[Any]) -> "IndexedSlices":
        slices = object.__new__(cls)
        (slices.values, slices.indices), slices.dense_shape = arrays, dense_shape
        return slices


def densify(value: Any) -> Any:
    """An array in place of IndexedSlices."""
    return value.to_dense() if isinstance(value, IndexedSlices) else value

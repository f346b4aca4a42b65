"""How an array is cut over a mesh."""

import math
import re
from collections.abc import Sequence
from typing import Any

from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.state.dtensor.mesh import MATCH, UNSHARDED, Mesh

from jax.sharding import NamedSharding, PartitionSpec

__all__ = ["MATCH", "UNSHARDED", "Layout"]

Spec = str | tuple[str, ...]


class Layout:
    """For each dimension of an array, the axis of `mesh` that cuts it, or UNSHARDED. Other axes hold copies.

    A tuple of axes cuts a dimension along all of them, the first into the largest blocks. In the layout that
    `relayout` gets, MATCH keeps a dimension as it is.
    """

    def __init__(self, sharding_specs: Sequence[Spec], mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise InputError(f"The mesh of a Layout is {mesh!r}. Give the result of dtensor.create_mesh.")
        given = sharding_specs if isinstance(sharding_specs, list | tuple) else [None]
        if not all(isinstance(axis, str) for spec in given for axis in (spec if isinstance(spec, tuple) else [spec])):
            raise TypeError(
                f"sharding_specs is {sharding_specs!r}. Give a list with one axis name, a tuple of them, or "
                "dtensor.UNSHARDED, for each dimension."
            )
        specs = list(map(_spec, sharding_specs))
        named = [(index, axis) for index, spec in enumerate(specs) for axis in _axes(spec)]
        for position, (index, axis) in enumerate(named):
            if axis not in mesh or axis in [earlier for _, earlier in named[:position]]:
                free = [own for own in mesh.dim_names if own not in [other for _, other in named]]
                repaired = [*specs[:index], *[*free[-1:], UNSHARDED][:1], *specs[index + 1 :]]
                fault = "twice, and an axis can cut only one dimension" if axis in mesh else "which the mesh lacks"
                raise InputError(
                    f'The layout {specs} names the axis "{axis}"{"," * (axis not in mesh)} {fault}. The mesh has '
                    f"{dict(mesh.jax_mesh.shape)}; use {repaired}, for example."
                )
        self._specs, self._mesh = tuple(specs), mesh

    @classmethod
    def replicated(cls, mesh: Mesh, rank: int) -> "Layout":
        """A whole copy on each device."""
        if rank < 0:
            raise InputError(f"rank is {rank}. Give the array's number of dimensions.")
        return cls([UNSHARDED] * rank, mesh)

    @classmethod
    def batch_sharded(cls, mesh: Mesh, batch_dim: str, rank: int, axis: int = 0) -> "Layout":
        """The mesh's axis `batch_dim` cuts the first dimension, or dimension `axis`."""
        if not -rank <= axis < rank:
            raise InputError(
                f"An array of rank {rank} has no dimension {axis}. Give a larger rank, or Layout.replicated."
            )
        return cls([batch_dim if d == axis % rank else UNSHARDED for d in range(rank)], mesh)

    @classmethod
    def inner_sharded(cls, mesh: Mesh, inner_dim: str, rank: int) -> "Layout":
        """The mesh's axis `inner_dim` cuts the last dimension."""
        return cls.batch_sharded(mesh, inner_dim, rank, axis=-1)

    @classmethod
    def from_string(cls, layout_str: str) -> "Layout":
        """The reverse of `to_string`."""
        if not (found := re.fullmatch(r"sharding_specs:(\S*) mesh:(.*)", str(layout_str))):
            raise InputError(f"{layout_str!r} is no layout. It must read like sharding_specs:x,unsharded, mesh:...")
        return cls([tuple(spec.split("|")) for spec in found[1].split(",") if spec], Mesh.from_string(found[2]))

    @classmethod
    def from_jax(cls, sharding: NamedSharding, rank: int) -> "Layout":
        """The layout of an array that has this sharding."""
        names = [spec or UNSHARDED for spec in sharding.spec] + [UNSHARDED] * (rank - len(sharding.spec))
        return cls(names, Mesh.from_jax(sharding.mesh))  # type: ignore[arg-type]

    def to_string(self) -> str:
        """`sharding_specs:x,unsharded,y|z, mesh:` and the mesh's string."""
        specs = "".join(f"{spec if isinstance(spec, str) else '|'.join(spec)}," for spec in self._specs)
        return f"sharding_specs:{specs} mesh:{self._mesh.to_string()}"

    @property
    def sharding_specs(self) -> list[Spec]:
        """For each dimension, an axis, a tuple of several, or UNSHARDED."""
        return list(self._specs)

    @property
    def mesh(self) -> Mesh:
        """The mesh."""
        return self._mesh

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self._specs)

    def num_shards(self, idx: int) -> int:
        """The number of pieces along one dimension."""
        return self._count(self._specs[idx])

    def is_fully_replicated(self) -> bool:
        """Whether no dimension is cut."""
        return all(spec == UNSHARDED for spec in self._specs)

    def sharding_for(self, shape: Sequence[int], name: str = "The array", pads: bool = False) -> NamedSharding:
        """JAX's sharding for an array of this shape, if the layout fits it. Whoever `pads` may have any size."""
        shape, specs = tuple(shape), self.sharding_specs
        if MATCH in specs:
            raise InputError(f"The layout {specs} has MATCH, which only relayout takes. Name an axis, or UNSHARDED.")
        if len(shape) != self.rank:
            raise InputError(
                f"{name} has shape {shape}, and the layout {specs} is for {self.rank} dimension(s). Give one entry for "
                f"each of its {len(shape)}, as in {self._that_fits(shape)}."
            )
        for dimension, size in enumerate(() if pads else shape):
            if size % (count := self.num_shards(dimension)):
                counts = [str(n) for n in range(2, min(size, 4 * count) + 1) if not size % n][-3:]
                other = f", or {in_words(counts, 'or')} devices on that axis" if counts else ""
                raise InputError(
                    f'{name} has shape {shape}; axis "{" x ".join(_axes(specs[dimension]))}" ({count} devices) does '
                    f"not divide dimension {dimension}. Use the layout {self._that_fits(shape)}{other}. A DVariable, "
                    "a layer's weight and an array inside instep.function may have any size."
                )
        while specs and specs[-1] == UNSHARDED:  # as JAX writes it
            specs.pop()
        return NamedSharding(self._mesh.jax_mesh, PartitionSpec(*(None if s == UNSHARDED else s for s in specs)))

    def _count(self, spec: Spec) -> int:
        return math.prod(map(self._mesh.dim_size, _axes(spec)))

    def _that_fits(self, shape: tuple[int, ...]) -> list[Spec]:
        """The nearest specs that do. An axis that is in the wrong place moves to the last dimension that it divides."""
        own = self._specs if len(shape) == self.rank else [UNSHARDED] * len(shape)
        specs = [s if not size % self._count(s) else UNSHARDED for s, size in zip(own, shape, strict=True)]
        for axis in (axis for axis in self._specs if axis != UNSHARDED and axis not in specs):
            free = [d for d, size in enumerate(shape) if specs[d] == UNSHARDED and not size % self._count(axis)]
            for dimension in free[-1:]:
                specs[dimension] = axis
        return specs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self._specs, self._mesh) == (other._specs, other._mesh)

    def __hash__(self) -> int:
        return hash((self._specs, self._mesh))

    def __repr__(self) -> str:
        return f"Layout({self.sharding_specs}, {self._mesh!r})"


def _spec(spec: Spec) -> Spec:
    return spec if isinstance(spec, str) or spec[1:] else spec[0] if spec else UNSHARDED


def _axes(spec: Spec) -> tuple[str, ...]:
    return spec if isinstance(spec, tuple) else () if spec in (UNSHARDED, MATCH) else (spec,)


def check_is_layout(value: Any, name: str = "layout") -> Layout:
    """The value, if it is a Layout."""
    if not isinstance(value, Layout):
        raise InputError(f"{name} is {value!r}. Give a dtensor.Layout, such as Layout.replicated(mesh, rank).")
    return value

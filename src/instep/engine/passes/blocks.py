"""State an operation as what each device computes on its own blocks of the operands."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Custom, accumulator
from instep.engine.kernels.products import is_large
from instep.engine.passes.dimensions import Dimensions, Factor, factors, follow
from instep.engine.passes.shardings import Shardings
from instep.engine.replicas.traced import among_zeros
from instep.state.mesh import TOKEN_AXES, Cut, DeviceMesh
from instep.state.sharding.padding import cropped, with_padding

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Blocks:
    """`compute` gives a block of the result. For a sum over rows that is a replica's part, and `base` is added last."""

    operands: Sequence[Slot]
    dimensions: Sequence[int | None]  # where the data axes cut each operand
    cuts: Sequence[Cut]  # and the model axes
    compute: Callable[..., Any]
    cut: Cut  # of the result
    base: Slot | None = None
    summed: tuple[str, ...] = ()  # the model axes along which the blocks are yet to be added up

    def transposed(self, transpose: Operation) -> "Blocks":
        """With that operation applied to each block."""
        cut = {axis: list(transpose.params["permutation"]).index(d) for axis, d in self.cut.items()}
        return dataclasses.replace(self, compute=lambda *blocks: transpose.apply(self.compute(*blocks))[0], cut=cut)

    @property
    def is_in_parts(self) -> bool:
        """Whether its one operand has the replicas' parts, stacked."""
        return self.compute is _only_block

    def finish(self, total: jax.Array, result: Slot) -> jax.Array:
        """The operation's result, from the sum of its parts."""
        own: jax.Array = cropped(total, result.shape).astype(result.dtype)
        return own if self.base is None else own + jnp.asarray(self.base.value)


def map_blocks(
    work: Sequence[Blocks], then: Callable[[list[Any]], list[Any]], mesh: DeviceMesh, specs: Sequence[PartitionSpec]
) -> list[jax.Array]:
    """Have each device compute its block of each, and give those to `then`, whose results lie as `specs` say."""

    def on_device(*operands: list[jax.Array]) -> list[jax.Array]:
        blocks = [own.compute(*given) for own, given in zip(work, operands, strict=True)]
        return then([jax.lax.psum(b, own.summed) if own.summed else b for own, b in zip(work, blocks, strict=True)])

    def value(slot: Slot, spec: PartitionSpec) -> Any:
        return with_padding(slot.value, NamedSharding(mesh.jax_mesh, spec))

    inputs = [list(map(mesh.spec, own.dimensions, own.cuts)) for own in work]
    operands = (list(map(value, own.operands, own_specs)) for own, own_specs in zip(work, inputs, strict=True))
    return mesh.map_devices(on_device, inputs, specs)(*operands)


def in_parts(sums: Mapping[Slot, Blocks], mesh: DeviceMesh) -> dict[Slot, Blocks]:
    """Compute the replicas' parts of these totals now."""
    cuts = [{axis: dimension + 1 for axis, dimension in own.cut.items()} for own in sums.values()]
    specs = [mesh.spec(0, cut) for cut in cuts]
    found = map_blocks(list(sums.values()), lambda blocks: [own[None] for own in blocks], mesh, specs) if sums else []
    results = {}
    for (total, own), cut, parts in zip(sums.items(), cuts, found, strict=True):
        parts = cropped(parts, (len(parts), *total.shape))
        results[total] = Blocks([Slot(parts.shape, parts.dtype, parts)], [0], [cut], _only_block, own.cut, own.base)
    return results


def as_product(operation: Operation, shardings: Shardings) -> Blocks | None:
    """A product or a convolution that keeps its rows, as each device's block of it."""
    if operation.name not in ("dot_general", "conv_general_dilated") or isinstance(operation, Custom):
        return None
    dimension = shardings.rows.get(operation.outputs[0], -1)
    along = next((factor for factor in factors(operation) if factor.output == dimension), None)
    if along is None or any(0 in slot.shape for slot in (*operation.inputs, *operation.outputs)):
        return None
    return _divided(operation, along, shardings)


def for_a_kernel(operation: Operation, shardings: Shardings) -> Callable[[], None] | None:
    """A way to run a CPU's convolution or large product on each device's blocks, since XLA cannot divide a kernel."""
    mesh = shardings.mesh
    if mesh.platform != "cpu" or (blocks := as_product(operation, shardings)) is None:
        return None
    (lhs, rhs), (output,) = operation.inputs, operation.outputs
    if output.shape[dimension := shardings.rows[output]] % mesh.replicas:
        return None
    if operation.name == "dot_general" and not is_large(lhs.shape, rhs.shape, operation.params["dimension_numbers"]):
        return None

    def run() -> None:
        specs = [mesh.spec(dimension, blocks.cut)]
        (result,) = map_blocks([blocks], lambda own: [own[0].astype(output.dtype)], mesh, specs)
        output.value = cropped(result, output.shape)

    return run


def sums_rows(operation: Operation, rows: Dimensions) -> Factor | None:
    """The factor along which the operation adds up rows, if it does."""
    if not any(slot in rows for slot in operation.inputs) or any(slot in rows for slot in operation.outputs):
        return None
    if operation.name == "scatter-add":  # the gradient of an embedding table
        numbers, updates = operation.params["dimension_numbers"], operation.inputs[2]
        scattered = [d for d in range(len(updates.shape)) if d not in numbers.update_window_dims]
        if numbers.operand_batching_dims or (dimension := rows.get(updates, -1)) not in scattered:
            return None
        return Factor((scattered.index(dimension), dimension), None, updates.shape[dimension])
    dimensions = [rows.get(slot, -1) for slot in operation.inputs]
    summed = (factor for factor in factors(operation) if factor.output is None)
    return next((f for f in summed if any(a == b for a, b in zip(f.operands, dimensions, strict=True))), None)


def as_row_sum(operation: Operation, shardings: Shardings) -> Blocks | None:
    """The operation as a sum of the replicas' parts, if it is one."""
    along = sums_rows(operation, shardings.rows)
    if along is None or any(0 in slot.shape for slot in operation.inputs):
        return None
    return (_scattered if operation.name == "scatter-add" else _divided)(operation, along, shardings)


def as_all_rows(operation: Operation, shardings: Shardings) -> Blocks:
    """Each replica puts its rows among zeros, so that they travel in a bucket like any sum."""
    mesh, (source,) = shardings.mesh, operation.inputs
    dimension = shardings.rows[source]
    return Blocks(
        [source], [dimension], [{}], lambda own: among_zeros(own, dimension, mesh.replica_id(), mesh.replicas), {}
    )


def _divided(operation: Operation, along: Factor, shardings: Shardings) -> Blocks:
    """A model axis cuts the factor that it cuts in the result, or else a summed one that it cuts in an operand."""
    mesh, (output,), chosen = shardings.mesh, operation.outputs, dict[str, Factor]()
    wanted, given = shardings.cut(output), list(map(shardings.cut, operation.inputs))
    others = [factor for factor in factors(operation) if factor != along] if mesh.model_axes else []
    for axis in mesh.model_axes:
        found = [f for f in others if f.output == wanted.get(axis, -1)]
        found += [
            f for f in others if f.output is None and any(c.get(axis, -1) == f.operands[n] for n, c in enumerate(given))
        ]
        on_rows = [*zip(given, along.operands, strict=True), (wanted, along.output)]
        found += [along] * (axis in TOKEN_AXES and any(cut.get(axis, -1) == d for cut, d in on_rows))
        for factor in found[:1]:
            pieces = mesh.size_of([axis, *(other for other in chosen if chosen[other] == factor)])
            pieces *= mesh.replicas if factor == along else 1
            is_grouped = operation.params.get("feature_group_count", 1) > 1  # Padding would add groups.
            if not factor.size % pieces or (shardings.can_cut(pieces, factor.size) and not is_grouped):
                chosen[axis] = factor
    summed = tuple(axis for axis, factor in chosen.items() if factor.output is None)

    def compute(*blocks: Any) -> Any:
        wide = accumulator(output.dtype) if summed or along.output is None else output.dtype
        if operation.name == "reduce_sum":
            (block,) = operation.apply(blocks[0].astype(wide))
        else:
            (block,) = operation.apply(*blocks, preferred_element_type=wide, **_groups_in(operation, *blocks))
        return block

    cuts = [{a: d for a, f in chosen.items() if (d := f.operands[n]) is not None} for n in range(len(given))]
    cut = {axis: factor.output for axis, factor in chosen.items() if factor.output is not None}
    return Blocks(operation.inputs, along.operands, cuts, compute, cut, summed=summed)


def _only_block(parts: jax.Array) -> jax.Array:
    return parts[0]


def _groups_in(operation: Operation, lhs: Any, rhs: Any) -> dict[str, int]:
    """A block of a grouped convolution may have only some of the groups."""
    if operation.params.get("feature_group_count", 1) == 1:
        return {}
    lhs_spec, rhs_spec, _ = operation.params["dimension_numbers"]
    return {"feature_group_count": lhs.shape[lhs_spec[1]] // rhs.shape[rhs_spec[1]]}


def _scattered(operation: Operation, along: Factor, shardings: Shardings) -> Blocks:
    """Each device adds to zeros in the shape of its own block of the table, and drops the rows that are another's."""
    mesh, (table, indices, updates), (output,) = shardings.mesh, operation.inputs, operation.outputs
    numbers, mode = operation.params["dimension_numbers"], jax.lax.GatherScatterMode
    windows = {d: own for own in numbers.update_window_dims for _, d in follow(operation, 2, own)}
    looked_up = [d for d in numbers.scatter_dims_to_operand_dims if d in numbers.inserted_window_dims]
    may_cut = [d for d in windows if d not in numbers.scatter_dims_to_operand_dims]
    may_cut += looked_up if operation.params["mode"] != mode.CLIP else []
    cut = {axis: d for axis, d in shardings.cut(output).items() if d in may_cut}
    axes = [tuple(axis for axis in cut if cut[axis] == d) for d in range(len(table.shape))]
    shape = [-(-size // mesh.size_of(own)) for size, own in zip(table.shape, axes, strict=True)]
    apply = functools.partial(operation.apply, unique_indices=False, indices_are_sorted=False)

    def compute(some_indices: Any, some_updates: Any) -> Any:
        zeros = jnp.zeros(shape, table.dtype)
        if not any(axes[d] for d in looked_up):
            return apply(zeros, some_indices, some_updates)[0]
        starts = [axes[d] and jax.lax.axis_index(axes[d]) * shape[d] for d in numbers.scatter_dims_to_operand_dims]
        own = some_indices - jnp.stack([0 if isinstance(start, tuple) else start for start in starts])
        return apply(zeros, own, some_updates, mode=mode.FILL_OR_DROP)[0]

    of_updates = {axis: windows[d] for axis, d in cut.items() if d in windows}
    return Blocks([indices, updates], along.operands, [{}, of_updates], compute, cut, base=table)

"""`instep.plan`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from instep.base.checks import in_words, whole_number
from instep.base.errors import InputError
from instep.cluster import progress
from instep.state.parallelism import Parallelism
from instep.tools.planning import drawing, report
from instep.tools.planning.blueprint import draw_up
from instep.tools.planning.options import Option, best_of_each
from instep.tools.planning.published import Published, is_published
from instep.tools.planning.room import beside_a_compilation
from instep.tools.planning.search import MOST_DEVICES, Search
from instep.tools.planning.target import find_target
from instep.training.strategies.base import Strategy

_MOST_TRACED_ROWS = 2**16  # Costs grow in step with the rows, and the engine's passes make an array of their numbers.


@dataclass(frozen=True, repr=False)
class Plan:
    """The ways to train a model on some devices. Print it to see the best."""

    model: str
    parameters: int
    optimizer: str
    batch_size: int
    devices: int
    memory: int
    machine: str
    devices_per_host: int
    model_flops: float  # of one step on all devices, without what `remat` computes again
    peak_flops: float  # of one device in a second, in the type that the model computes in
    notes: list[str]  # what had to be assumed
    options: list[Option]
    devices_needed: int | None  # where no option fits, the next count on which one does

    @property
    def recommended(self) -> Option | None:
        """The fastest option that fits."""
        fitting = (option for option in self.options if option.fits)
        return min(fitting, key=lambda option: option.step_seconds, default=None)

    @property
    def code(self) -> str:
        """The recommended strategy, as a line to paste."""
        return self._chosen().code

    def strategy(self) -> Strategy:
        """The recommended strategy. Make the model in its scope."""
        return self._chosen().strategy()

    def as_dict(self) -> dict[str, Any]:
        """What `instep plan --json` prints."""
        options = [option.as_dict() for option in self.options]
        return {**vars(self), "options": options, "recommended": self.recommended and self.recommended.as_dict()}

    def _chosen(self) -> Option:
        if self.recommended is None:
            raise InputError(self._shortfall())
        return self.recommended

    def _shortfall(self) -> str:
        least = min(self.options, key=lambda option: option.total_bytes)
        repair = f"It would fit on {self.devices_needed} devices."
        if self.devices_needed is None:
            repair = f"Nor would it on {MOST_DEVICES:,} devices. Use devices with more memory, or a smaller model."
        memory, needed = report.size(self.memory), report.size(least.total_bytes)
        return f"Nothing fits in {memory}: the least is {needed}, with {least.name}. {repair}"

    def __repr__(self) -> str:
        lines = [
            f"{report.printable(self.model)}: {self.parameters:,} parameters; optimizer {self.optimizer}",
            f"Batches of {self.batch_size} on {self.devices} device(s) of {report.size(self.memory)} ({self.machine})",
            *self.notes,
            "",
            *report.table(self.options),
            f"The best of {len(self.options)} options. Temporaries and times are estimates.",
            "",
        ]
        if (best := self.recommended) is None:
            return "\n".join([*lines, self._shortfall()])
        share = self.model_flops / (best.step_seconds * self.devices * self.peak_flops)
        pace = f"About {report.duration(best.step_seconds)} a step, at {share:.0%} of peak FLOPs"
        lines += [*pictures[1:], ""] if (pictures := drawing.draw(best, self.devices_per_host)) else []
        return "\n".join([*lines, f"Recommended: {best.name}", f"{pace}:", "", f"    {best.code}"])


def plan(
    model: Any,
    batch_size: int,
    devices: int | None = None,
    memory: int | str | None = None,
    *,
    accelerator: str | None = None,
    link: str | None = None,
    devices_per_host: int | None = None,
    input_shape: Any = None,
    batch: Any = None,
    sequence_length: int | None = None,
    lora_rank: int | None = None,
    dtype: str | None = None,
    **settings: Any,
) -> Plan:
    """Find the fastest settings of `create_strategy` that fit, without allocating the weights.

    Without `accelerator`, and without `devices` or `memory`, the plan is for this job's devices as measured. Every
    worker must then call this, and each gets the same plan.

    Args:
        model: A function that returns the model, "module:function", the path of a .keras file, or a model. If it is not
            compiled, the optimizer is taken to be Adam. Or a language model's name on Hugging Face, its folder or its
            config.json.
        batch_size: The global batch size.
        devices: The number of devices, on all workers.
        memory: What one device can spare, in bytes or as in "16GiB".
        accelerator: Such as "h100" or "tpu-v5e", or "local" to measure this job.
        link: "nvlink" or "pcie" within a host; "infiniband", "ethernet" or such as "200gbit" between hosts; or both.
        devices_per_host: Those that share the faster link.
        input_shape: The shape of one row, or a structure of `keras.Input`s, for a model that does not fix it.
        batch: In place of that, a batch as `fit` would get it, with any number of rows. Only its shapes are read.
        sequence_length: The tokens in a row of a language model.
        lora_rank: For a published model, the rank of its LoRA.
        dtype: For a published model, "fp32" or "bf16". The default is "bf16" on accelerators.
        **settings: Those options of `create_strategy` that are not to be searched, such as `shard` or `pipeline`.
    """
    batch_size = whole_number("batch_size", batch_size, 1, 2**31 - 1)
    fixed = _checked(settings)
    shapes = {"input_shape": input_shape, "batch": batch, "sequence_length": sequence_length}
    if len(given := [name for name, value in shapes.items() if value is not None]) > 1:
        raise InputError(f"{in_words(given, 'and')} each give the shape of a row. Keep one.")
    published = Published(model, sequence_length, lora_rank, dtype) if is_published(model) else None
    if published and given and sequence_length is None:
        raise InputError(f"{given[0]} does not apply to {model}. Give its tokens in a row, as sequence_length.")
    if published and "split_points" in fixed:
        raise InputError("split_points is for a model of your own. A published one's stages are balanced by cost.")
    if not published and (lora_rank is not None or dtype is not None):
        raise InputError("lora_rank and dtype are for a published model. Set them in the function that builds yours.")
    machine, count, limit, notes = find_target(devices, memory, accelerator, link, devices_per_host)
    rows = min(batch_size, _MOST_TRACED_ROWS)
    with progress.slow_work():
        if published:
            blueprints, reach, own = published.draw_up(rows, machine)
        else:
            shape = input_shape if sequence_length is None else (whole_number("sequence_length", sequence_length, 1),)
            blueprints, reach, own = [draw_up(model, rows, shape, batch, machine)], 0, []
        search, first = Search(blueprints, reach, machine, batch_size, limit, fixed), blueprints[0]
        options = search.all_options(count)
        if memory is None and machine.platform == "cpu":
            least = min(option.total_bytes for option in options)
            limit = search.memory = beside_a_compilation(limit, count, search.kernels, least)
            options = [dataclasses.replace(option, fits=option.total_bytes <= limit) for option in options]
        needed = None if any(option.fits for option in options) else search.devices_needed(count)
    best = set(map(id, best_of_each(options, lambda own: (own.shard, own.remat, *own.model_axes.items()))))
    options = [own for own in options if own.parallelism.replica_size == own.parallelism.tensor or id(own) in best]
    return Plan(
        published.source.name if published else first.name,
        search.parameters,
        first.optimizer,
        batch_size,
        count,
        limit,
        machine.name,
        machine.devices_per_host,
        search.flops,
        machine.peak_flops[search.product],
        [*own, *first.notes, *search.notes, *notes],
        options,
        needed,
    )


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Parallelism) if field.name != "parallel"]
    if unknown := [name for name in settings if name not in names]:
        raise InputError(
            f"plan has no argument {unknown[0]}. The settings that it can keep are {in_words(names, 'and')}."
        )
    checked = dataclasses.replace(Parallelism("parameters"), **settings)
    return {name: getattr(checked, name) for name in settings}

"""What every strategy offers, and the scope that attaches it to Keras models."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from instep.base import observer
from instep.base.adapters import keras_state, keras_trainer
from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.cluster import job, progress, supervised
from instep.cluster.devices import Device, device_name
from instep.cluster.process_group import ProcessGroup
from instep.cluster.resolvers import ClusterResolver
from instep.engine.replicas import threads
from instep.engine.replicas.collectives import Axes, ReduceOp
from instep.engine.replicas.replica_context import ReplicaContext
from instep.state import context
from instep.state.mesh import CONTEXT_AXIS, DeviceMesh
from instep.state.options import Bucketing, OuterSteps
from instep.state.parallelism import Parallelism
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding import safe_forms
from instep.state.sharding.checks import meshes_of
from instep.state.sharding.keras_objects import adopt
from instep.state.sharding.policy import PLAIN
from instep.state.sharding.sharded_state import ShardedState
from instep.training.backup_settings import backup_among, listed
from instep.training.callbacks import Watcher
from instep.training.driver import ModelDriver
from instep.training.input.distributed import DistributedDataset
from instep.training.input.sources import InputContext, InputOptions, OwnBatches, SplitBatches, ValueContext
from instep.training.local_steps import LocalStepsDriver
from instep.training.pruning import pruning_among
from instep.training.strategies import results
from instep.training.strategies.extended import StrategyExtended

import jax
import keras

ModelT = TypeVar("ModelT", bound=keras.Model)


class Strategy(abc.ABC):
    """A way to spread one program over devices and workers."""

    _yields_to_others = False  # whether another strategy's scope may open inside this one's
    _distributes_variables = True
    steps_per_run: int | None = None
    _devices: Sequence[Device]  # one for each replica, on all workers, in replica order
    _mesh: DeviceMesh | None = None  # unless it is one axis over `_devices`

    @abc.abstractmethod
    def __init__(
        self,
        *,
        bucketing: Bucketing | None = None,
        batch_statistics: str = "global",
        gradient_dtype: str | None = None,
        parallelism: Parallelism | None = None,
        outer_steps: OuterSteps | None = None,
        cluster_resolver: ClusterResolver | None = None,
        home: Device | None = None,
    ) -> None:
        if batch_statistics not in ("global", "replica"):
            raise InputError(
                f'batch_statistics is {batch_statistics!r}. Use "global" for the numbers of one device, or "replica" '
                "to normalise each replica's rows by themselves."
            )
        if gradient_dtype is not None and not (isinstance(gradient_dtype, str) and gradient_dtype == "bfloat16"):
            raise InputError(
                f'gradient_dtype is {gradient_dtype!r}. Use "bfloat16" to halve the traffic, or None for the numbers '
                "of one device."
            )
        if (
            outer_steps
            and parallelism
            and (parallelism.shard != "none" or parallelism.model_axes or parallelism.parallel)
        ):
            others = [*parallelism.model_axes, *["parallel"] * bool(parallelism.parallel)] or ["tensor"]
            raise InputError(
                "With sync_every each worker keeps a whole model of its own. Leave "
                f"{in_words(['shard', *others], 'and')} out."
            )
        if outer_steps:
            supervised.terms.compares = False  # The workers' weights differ by design.
        self._gradient_dtype, self._outer_steps = gradient_dtype, outer_steps
        self._batch_statistics, self._parallelism = (
            batch_statistics,
            observer.current.parallelism(parallelism or Parallelism()),
        )
        self._home, self._bucketing, self._cluster_resolver = home, bucketing or Bucketing(), cluster_resolver
        self._workers = ProcessGroup()
        self._kept: dict[str, Any] = {}  # the options that are not the planner's to choose
        if not self._yields_to_others:
            job.prepare()

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, on all workers, that share each batch."""
        return len(self._devices)

    @property
    def num_workers(self) -> int:
        """The number of processes that train together."""
        return self._workers.count

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that should write files and print reports."""
        return self._workers.is_chief

    @property
    def cluster_resolver(self) -> ClusterResolver | None:
        """The cluster and this process's task, for a strategy that spans workers."""
        return self._cluster_resolver

    @contextlib.contextmanager
    def scope(self) -> Iterator["Strategy"]:
        """A block in which each new variable, and each Keras model made, loaded or compiled, is this strategy's.

        The model stays distributed after the block ends. A scope belongs to the thread that entered it.
        """
        with context.scope(self._group):
            yield self

    def run(self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        """Call `fn` on each replica, with its own part of each PerReplica in the arguments.

        The result has `fn`'s structure, with a PerReplica wherever the replicas returned different objects. If any
        replica raises, no variable changes.
        """
        if self._outer_steps:
            raise self._outer_steps.refuse("strategy.run")
        self._group.keep_replicas()
        if keras_state.current_scope() is None:
            progress.count_steps(1)
            self._parallelism.warn_if_idle("strategy.run is outside instep.function")
        return observer.current.step("run", self._group, functools.partial(threads.run, self._group, fn), args, kwargs)

    def reduce(self, reduce_op: ReduceOp | str, value: Any, axis: Axes | None = None) -> Any:
        """The "sum" or the "mean" of a PerReplica over all replicas, and also along `axis` if that is given."""
        return observer.current.step("reduce", self._group, lambda: results.reduce(self._group, reduce_op, value, axis))

    def gather(self, value: Any, axis: int) -> Any:
        """The pieces of a PerReplica on all replicas, joined along `axis` in replica order."""
        return observer.current.step("gather", self._group, lambda: results.gather(self._group, value, axis))

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """`value` as each of this worker's replicas has it. An ordinary value comes once."""
        return observer.current.step("local_results", self._group, lambda: results.local_results(self._group, value))

    def distribute_dataset(self, dataset: Iterable[Any], options: InputOptions | None = None) -> DistributedDataset:
        """Split each batch of `dataset` between the replicas. Every worker gives the same dataset."""
        return SplitBatches(self._group, dataset, options, self.steps_per_run)

    def distribute_datasets_from_function(
        self, dataset_fn: Callable[[InputContext], Any], options: InputOptions | None = None
    ) -> DistributedDataset:
        """Call `dataset_fn` on each worker, and give its batches to that worker's replicas in turn.

        A replica whose data has ended gets empty batches until all data has. `dataset_fn` may also return a function
        that gives one batch at each call, until it raises StopIteration.
        """
        self._group.keep_replicas()
        return OwnBatches(self._group, dataset_fn, options, self.steps_per_run)

    def distribute_values_from_function(self, value_fn: Callable[[ValueContext], Any]) -> Any:
        """A PerReplica of what `value_fn` returns for each replica."""
        self._group.keep_replicas()
        return results.from_function(self._group, value_fn)

    @functools.cached_property
    def extended(self) -> StrategyExtended:
        """The lower-level methods: `reduce_to`, `update`, `worker_devices` and others."""
        return StrategyExtended(self._group)

    @functools.cached_property
    def _replica_context(self) -> ReplicaContext:
        return ReplicaContext(self._group)

    @functools.cached_property
    def _group(self) -> ReplicaGroup:
        devices, is_default = list(self._devices), self._yields_to_others
        group = ReplicaGroup(
            self, devices, self._workers, self._bucketing, self._home, self._distributes_variables, is_default
        )
        group.batch_statistics, group.parallelism = self._batch_statistics, self._parallelism
        group.given_mesh, group.gradient_dtype = self._mesh, self._gradient_dtype
        group.outer_steps, group.kept = self._outer_steps, self._kept
        self._lay_out(group)
        observer.current.created(group)
        return group

    def _divide(self, devices: Sequence[Device]) -> None:
        """Make replicas of these devices, as the options say."""
        self._mesh = self._parallelism.mesh_of(devices)
        if self._parallelism.parallel:  # Until the choice, nothing needs more room than it must.
            self._kept = {name: own for name, own in self._parallelism.settings.items() if name != "parallel"}
            self._mesh, self._parallelism = None, Parallelism("parameters", parallel="auto")
        self._devices = devices if self._mesh is None else self._mesh.leaders
        if self._mesh is not None:
            for mesh in (self._mesh, *(self._mesh.stages[:1] if self._parallelism.pipeline > 1 else ())):
                safe_forms.protect(mesh.jax_mesh)
            if self._parallelism.pipeline > 1 and self._workers.count > 1:
                job.stage_links(self._mesh.columns)

    def _lay_out(self, group: ReplicaGroup) -> None:
        """Give the replica group its sharding policy."""
        options, earlier = self._parallelism, group.policy
        if earlier is not None:
            earlier.follow(options, group.mesh)
        is_sharded = options.model_axes.keys() - {CONTEXT_AXIS} or (options.shard != "none" and group.size > 1)
        group.policy = (earlier or ShardedState(options, group.mesh)) if is_sharded else None

    @property
    def _local_devices(self) -> list[Device]:
        return [
            device
            for device in (self._mesh.devices if self._mesh else self._devices)
            if device.process_index == jax.process_index()
        ]

    def _make_driver(self, model: keras.Model) -> ModelDriver:
        return (LocalStepsDriver if self._outer_steps else ModelDriver)(model, self._group)

    def __repr__(self) -> str:
        workers = f", {self.num_workers} workers" if self.num_workers > 1 else ""
        options = f"{self._parallelism}{f', sync_every={self._outer_steps.every}' if self._outer_steps else ''}"
        return f"{type(self).__name__}({', '.join(map(device_name, self._local_devices))}{workers}{options})"


def innermost_scope() -> Strategy | None:
    """The strategy whose scope this thread is in."""
    group = context.here().group
    return None if group is None else group.strategy


def workers_of(strategy: Strategy) -> ProcessGroup:
    """The strategy's workers, for the parts of instep that must keep them in step."""
    return strategy._workers


def mesh_of(strategy: Strategy) -> DeviceMesh:
    """The strategy's devices, for the parts of instep that prepare their rows."""
    return strategy._group.mesh


def rearrange(strategy: Strategy, options: Parallelism) -> None:
    """Put the planner's choice in place of `parallel="auto"`. Variables and batches move when they are next used."""
    group, strategy._parallelism = strategy._group, options
    strategy._divide(group.mesh.devices)
    group.rearrange(strategy._devices, strategy._mesh, options)
    strategy._lay_out(group)


_has_a_model = False  # Once a strategy has, a model that trains without one may well be meant to.


def distribute(model: ModelT, strategy: Strategy) -> ModelT:
    """Make an existing model `strategy`'s, with its weights and optimizer state, and return it."""
    if not isinstance(model, keras.Model) or not isinstance(strategy, Strategy):
        raise InputError(
            f"distribute takes a keras.Model and an instep strategy, and got {type(model).__name__} and "
            f"{type(strategy).__name__}. Call instep.distribute(model, instep.create_strategy())."
        )
    _attach(model, strategy)
    adopt(model, strategy._group.policy or PLAIN)
    return model


def _attach(model: keras.Model, strategy: Strategy) -> None:
    global _has_a_model
    _has_a_model = True
    driver = keras_trainer.driver_of(model)
    if not isinstance(driver, ModelDriver) or driver.group is not strategy._group:
        keras_trainer.attach(model, strategy._make_driver(model))


def _claim(model: keras.Model) -> None:
    strategy = innermost_scope()
    # Compiling under the default strategy must not take a model away from another.
    if strategy is not None and not (strategy._yields_to_others and keras_trainer.driver_of(model)):
        _attach(model, strategy)


def _check_stock(model: keras.Model, method: str, arguments: dict[str, Any]) -> None:
    if job.workers().count > 1 and any(mesh.is_multi_process for *_, mesh in meshes_of(model.weights)):
        raise InputError(
            f"The weights of {model.name} lie on a mesh that spans workers, so {method} needs a strategy to keep them "
            "in step. Call instep.distribute(model, instep.MeshStrategy(mesh)) first."
        )
    if method == "fit" and (strategy := innermost_scope()) is not None and not strategy._yields_to_others:
        distribute(model, strategy)
        return
    if method == "fit" and job.workers().count > 1 and not _has_a_model:
        raise InputError(
            f"{model.name} was made outside the strategy's scope, so each worker would train a separate copy. Make it "
            "under `with strategy.scope():`, or call instep.distribute(model, strategy). If separate copies are meant, "
            'give it to instep.OneDeviceStrategy("CPU:0").'
        )
    given = arguments["callbacks"] if method == "fit" else None
    if backup_among(given) or pruning_among(given) or any(isinstance(own, Watcher) for own in listed(given)):
        group = ReplicaGroup(None, jax.local_devices()[:1], ProcessGroup(), Bucketing())
        keras_trainer.attach(model, ModelDriver(model, group))


keras_trainer.install(_claim, _check_stock, progress.report_progress)

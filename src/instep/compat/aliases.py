"""TensorFlow's older spellings. Each is a thin alias of a current name; importing this adds them to the classes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing
from instep.base.adapters.keras_hooks import intercept
from instep.base.adapters.patching import wrap
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster.devices import resolve_device, resolve_devices
from instep.cluster.resolvers import ClusterResolver
from instep.engine.function import function
from instep.engine.replicas.replica_context import ReplicaContext
from instep.engine.replicas.values import PerReplica
from instep.state.options import CommunicationImplementation, CommunicationOptions
from instep.state.replica_group import DistributedValues
from instep.state.variables.creation import variable_creator_scope
from instep.state.variables.variable import SyncOnReadVariable
from instep.training.input.distributed import DistributedDataset, DistributedIterator
from instep.training.input.sources import InputOptions, InputReplicationMode
from instep.training.strategies.base import Strategy, distribute
from instep.training.strategies.central_storage import CentralStorageStrategy
from instep.training.strategies.default import get_replica_context, set_strategy
from instep.training.strategies.extended import StrategyExtended
from instep.training.strategies.mirrored import MirroredStrategy
from instep.training.strategies.multi_worker import MultiWorkerMirroredStrategy
from instep.training.strategies.tpu import TPUStrategy

import jax
import keras

__all__ = ["DistributedValues"]

get_tower_context = get_replica_context
experimental_set_strategy = set_strategy
TowerLocalVariable = SyncOnReadVariable
CollectiveCommunication = CommunicationImplementation


class DistributeConfig(NamedTuple):
    """The strategies of an estimator's training and evaluation, and the cluster that they run on."""

    train_distribute: Strategy | None = None
    eval_distribute: Strategy | None = None
    remote_cluster: Any = None


@dataclass(frozen=True)
class RunOptions:
    """TensorFlow's hints for a TPU. Each batch shape gets its own program, so a batch size may be dynamic or not."""

    experimental_enable_dynamic_batch_size: bool = True
    experimental_bucketizing_dynamic_shape: bool = False
    experimental_xla_options: Any = None

    def __post_init__(self) -> None:
        if self.experimental_bucketizing_dynamic_shape:
            raise InputError("instep does not round shapes up. Pad to a few lengths with Dataset.padded_batch.")
        if self.experimental_xla_options is not None:
            raise InputError("One run takes no XLA options of its own. Set them in the XLA_FLAGS variable.")


class CollectiveHints(CommunicationOptions):
    """`CommunicationOptions`."""


class CollectiveAllReduceStrategy(MultiWorkerMirroredStrategy):
    """`MultiWorkerMirroredStrategy`, as `experimental` and `contrib` had it."""

    def __init__(
        self,
        communication: CommunicationImplementation = CommunicationImplementation.AUTO,
        cluster_resolver: ClusterResolver | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("communication_options", CommunicationOptions(implementation=communication))
        super().__init__(cluster_resolver, **options)


class Monitor:
    """Runs a step many times. With an `iterator`, the step takes a batch and is compiled by `function(steps=)`."""

    def __init__(self, step_callable: Callable[..., Any], iterator: Iterator[Any] | None = None) -> None:
        self._step, self._iterator = step_callable, iterator
        self._compiled = functools.cache(lambda steps: function(step_callable, steps))

    def run_steps(self, num_steps: int | None = None) -> None:
        """Run `num_steps` steps, or until the data ends."""
        with contextlib.suppress(StopIteration):
            if self._iterator is not None and num_steps:
                self._compiled(num_steps)(self._iterator)
                return
            for _ in itertools.count() if num_steps is None else range(num_steps):
                self._step() if self._iterator is None else self._compiled(1)(self._iterator)


class _InputIterator(DistributedIterator):
    """An iterator that can start again."""

    def __init__(self, dataset: DistributedDataset) -> None:
        self._dataset = dataset
        self.initialize()

    def initialize(self) -> None:
        """Go back to the first element."""
        vars(self).update(vars(iter(self._dataset)))


def _call_for_each(strategy: Strategy, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("run_concurrently", False):
        raise InputError("Eager replicas take turns. To run them at once, compile the step with instep.function.")
    if not args and kwargs.keys() <= {"args", "kwargs"}:
        return strategy.run(fn, **kwargs)
    return strategy.run(fn, args, kwargs)


def _tower_local_var_scope(_: Any, aggregation: str) -> contextlib.AbstractContextManager[None]:
    def create(next_creator: Callable[..., Any], **arguments: Any) -> Any:
        return next_creator(
            **{**arguments, "trainable": False, "synchronization": "on_read", "aggregation": aggregation}
        )

    return variable_creator_scope(create)


def _fetch(_: Any, val: Any, destination: str = "CPU:0", fn: Callable[[Any], Any] = lambda value: value) -> Any:
    if isinstance(val, PerReplica):
        raise InputError("fetch takes a value that the replicas share. For a PerReplica, use strategy.reduce.")
    device = resolve_device(destination)
    with jax.default_device(device):
        return fn(jax_tracing.on_device(keras.ops.convert_to_tensor(val), device))


def _make_input_fn_iterator(
    strategy: Strategy,
    input_fn: Callable[..., Any],
    replication_mode: InputReplicationMode = InputReplicationMode.PER_WORKER,
) -> _InputIterator:
    options = InputOptions(replication_mode=replication_mode)
    return _InputIterator(strategy.distribute_datasets_from_function(input_fn, options))


def _run_on_next(strategy: Strategy, fn: Callable[..., Any], input_iterator: Iterator[Any] | None = None) -> Any:
    return strategy.run(fn, () if input_iterator is None else (next(input_iterator),))


def _run(stock: Any, strategy: Strategy, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
    if not isinstance(options, RunOptions | None):
        raise InputError(f"options is {options!r}. Give instep.RunOptions(...), or None.")
    return stock(strategy, fn, args, kwargs)


def _distribute_dataset(stock: Any, strategy: Strategy, dataset: Any, options: InputOptions | None = None) -> Any:
    if callable(dataset) and not hasattr(dataset, "__iter__"):
        return strategy.distribute_datasets_from_function(lambda _: dataset(), options)
    return stock(strategy, dataset, options)


def _gpu_names(count: Any) -> list[str]:
    return [f"GPU:{index}" for index in range(whole_number("The number of GPUs", count, 0))] or ["CPU:0"]


def _rename_arguments(
    cls: type[Any], renamed: dict[str, str], convert: Callable[[Any], Any] = lambda value: value
) -> None:
    def init(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        for old, new in renamed.items():
            if (value := kwargs.pop(old, None)) is not None:
                if kwargs.get(new) is not None:
                    raise InputError(f"{cls.__name__} got both {old} and {new}. Give {new} alone.")
                kwargs[new] = convert(value)
        stock(self, *args, **kwargs)

    wrap(cls, "__init__", init)


def _with_gpus_per_worker(
    stock: Any, strategy: Strategy, *args: Any, num_gpus_per_worker: int | None = None, **kwargs: Any
) -> None:
    names = None if num_gpus_per_worker is None else _gpu_names(num_gpus_per_worker)
    stock(strategy, *args, **kwargs)
    if names is not None:
        platform = resolve_devices(names)[0].platform
        by_worker = [jax.local_devices(worker, backend=platform) for worker in range(strategy.num_workers)]
        strategy._devices = [device for devices in by_worker for device in devices[: len(names)]]


@intercept("compile")
def _compile(stock: Callable[..., None], model: keras.Model, *args: Any, **kwargs: Any) -> None:
    strategy = kwargs.pop("distribute", None)
    stock(model, *args, **kwargs)
    if strategy is not None:
        distribute(model, strategy)


def _add(classes: Sequence[type], **members: Any) -> None:
    for cls, (name, member) in itertools.product(classes, members.items()):
        setattr(cls, name, member)


_add(
    [Strategy],
    experimental_distribute_dataset=Strategy.distribute_dataset,
    experimental_distribute_datasets_from_function=Strategy.distribute_datasets_from_function,
    experimental_distribute_values_from_function=Strategy.distribute_values_from_function,
    experimental_local_results=Strategy.local_results,
    experimental_run_v2=lambda strategy, *args, **kwargs: strategy.run(*args, **kwargs),
    experimental_run=_run_on_next,
    call_for_each_replica=_call_for_each,
    call_for_each_tower=_call_for_each,
    colocate_vars_with=lambda strategy, variable: strategy.extended.colocate_vars_with(variable),
    fetch=_fetch,
    make_dataset_iterator=lambda strategy, dataset: _InputIterator(strategy.distribute_dataset(dataset)),
    make_input_fn_iterator=_make_input_fn_iterator,
    unwrap=Strategy.local_results,
    worker_device_index=property(lambda s: s.distribute_values_from_function(lambda c: c.replica_id_in_sync_group)),
)
_add([Strategy, ReplicaContext], num_towers=property(lambda self: self.num_replicas_in_sync))
_add([Strategy, ReplicaContext], tower_local_var_scope=_tower_local_var_scope)
_add([Strategy, StrategyExtended], read_var=lambda _, variable: variable.value)
_add([ReplicaContext], tower_id=ReplicaContext.replica_id_in_sync_group)
_add(
    [StrategyExtended],
    call_for_each_replica=lambda self, fn, args=(), kwargs=None: self._group.strategy.run(fn, args, kwargs),
    experimental_require_static_shapes=False,
)
_add([DistributedDataset], make_one_shot_iterator=DistributedDataset.__iter__)
wrap(Strategy, "run", _run)
wrap(Strategy, "distribute_dataset", _distribute_dataset)
wrap(MultiWorkerMirroredStrategy, "__init__", _with_gpus_per_worker)
_rename_arguments(MirroredStrategy, {"num_gpus": "devices", "num_gpus_per_worker": "devices"}, _gpu_names)
_rename_arguments(CentralStorageStrategy, {"num_gpus_per_worker": "compute_devices"}, _gpu_names)
_rename_arguments(TPUStrategy, {"experimental_device_assignment": "device_assignment"})
_rename_arguments(InputOptions, {f"experimental_{name}": name for name in ("fetch_to_device", "replication_mode")})

"""The one way from Python to the devices: trace a function, choose its partitioning mode, and execute it."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.jaxprs import Slot
from instep.base.errors import InputError
from instep.base.imports import without_collections
from instep.cluster import job
from instep.cluster.process_group import ProcessGroup
from instep.engine import rewrites, shortage
from instep.engine.agreement import CallAgreement, note_origin
from instep.engine.executor import Executor
from instep.engine.graph import Graph
from instep.engine.layouts import with_layouts
from instep.engine.passes.each_replica import EachReplica
from instep.engine.passes.global_batch import GlobalBatch
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.tables import with_sparse_gradients
from instep.engine.pipeline.plan import Plan
from instep.engine.replicas.traced import JOIN
from instep.engine.replicas.values import Spread, keep_pieces
from instep.engine.residents import as_argument, as_local, as_result
from instep.engine.signatures import Signature, split_results
from instep.engine.tracing import Recorder, Recording
from instep.engine.updates import find_updates, trained_among, watch_objects, with_sharded_state, without_unreturned
from instep.state import context
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.checks import meshes_of, one_mesh
from instep.state.sharding.moves import move
from instep.state.sharding.policy import policy_of
from instep.state.superseded import supersede

import keras

# Set in a process whose variables live in another. It gives what stands in for an `Executor`.
executor_elsewhere: Callable[[Graph], Any] | None = None
# The planner, which is on a higher floor. It puts its choice for a compiled step in place of `parallel="auto"`.
choose_parallelism: Callable[["Step"], None] | None = None


class Step:
    """`function` for arguments of one signature: `trace`, then `compile`, then call it.

    Given a `group`, it runs there on the global batch, and leaves its results on the mesh. Otherwise the trace shows
    which strategy it uses, and how.
    """

    results: Signature
    partitioner: Partitioner
    executor: Any  # an `Executor`, or what `executor_elsewhere` gives
    updates: dict[int, int]  # by position, the argument of which a result is a new value
    trained: list[int]  # those of these arguments whose new values come from a gradient

    def __init__(
        self, function: Callable[..., Any], name: str, signature: Signature, group: ReplicaGroup | None = None
    ) -> None:
        self.name, self.signature, self.recording = name, signature, Recording()
        self._function, self._given = function, group
        self._programs: tuple[int, ...] = ()
        self._has_run = False

    @property
    def group(self) -> ReplicaGroup | None:
        """The replicas of the strategy that it uses, as far as the trace has come."""
        recorder = self.recording.recorder
        return self._given or (recorder and recorder.group) or self.signature.group

    @property
    def variables(self) -> list[keras.Variable]:
        """Those that the function has read or written."""
        assert self.recording.recorder is not None
        return [variable for variable, _ in self.recording.recorder.placeholders.values()]

    @contextlib.contextmanager
    def shared_errors(self) -> Iterator[None]:
        """A block whose error the other workers hear of."""
        try:
            yield
        except BaseException:
            with self.group.workers.joint_work() if self.group else contextlib.nullcontext():
                raise

    @without_collections()
    def trace(self) -> None:
        """Run the Python."""
        try:
            self._trace(joins_batches=True)
        except AttributeError as error:
            if error.name != "values" or self.signature.batch is None or not jax_tracing.is_traced(error.obj):
                raise
            self._trace(joins_batches=False)  # It reads the batch as TensorFlow's PerReplica.

    def _trace(self, joins_batches: bool) -> None:
        unreturned: list[tuple[str, Any]] = []

        def traced(recorder: Recorder, *arrays: Any) -> list[Any]:
            args, kwargs = self.signature.in_trace(recorder, arrays, joins_batches)
            find_unreturned = watch_objects((args, kwargs))
            results = self._function(*args, **kwargs)
            unreturned[:] = find_unreturned(results)
            self.results, result_arrays = split_results(results, recorder)
            return [*result_arrays, *(array for _, array in unreturned)]

        try:
            with context.at(context.here(), batch=self.signature.batch if joins_batches else None):
                self.recording.record(traced, self.signature.shapes())
        except jax_tracing.NEEDS_A_VALUE as error:
            error.add_note(
                f"{self.name} is compiled, so its arrays have no values yet. Return the array and use it outside, "
                "branch with keras.ops.cond or keras.ops.where, or print with jax.debug.print."
            )
            raise
        self.recording.graph = without_unreturned(self.recording.graph, [kind for kind, _ in unreturned], self.name)

    def compile(self, values: Sequence[Any], show: Any = as_local) -> None:
        """Make the executor, and give the variables that the trace has made their first values from `values`."""
        is_first = any(policy_of(own).is_provisional(own) for own in self.recording.graph.variables.values())
        graph = with_layouts(self.recording.graph)
        outer = self.group.outer_steps if self.group else None
        if outer and graph.written and graph.is_training:
            raise outer.refuse(self.name)
        self._provisional = [v for v in graph.variables.values() if policy_of(v).is_provisional(v)]
        self._where, self._show = self._find_mesh(), show
        self._options = self.group and self.group.parallelism
        laid_out = {slot: own for slot, own in zip(graph.arguments, self.signature.shardings, strict=True) if own}
        graph = traced = dataclasses.replace(graph, shardings={**graph.shardings, **laid_out})
        partitioner = self._partition(graph, self.results)
        self.updates = find_updates(partitioner, self.signature.paths, self.results.paths)
        self.trained = trained_among(partitioner.graph, self.updates)
        if self.updates and self.group is not None and self.group.policy is not None:
            sharded = with_sharded_state(partitioner, self.updates, self.group.policy)
            graph = dataclasses.replace(graph, shardings=sharded.shardings, targets=sharded.targets)
        graph, plan = self._with_options(graph, is_first, calls_run=not isinstance(partitioner, GlobalBatch))
        if (graph := graph if plan else self._with_sparse_gradients(graph)) is not traced:
            partitioner = self._partition(graph, self.results)
        self.partitioner, graph = partitioner, partitioner.graph
        self._shardings = list(map(graph.shardings.get, graph.arguments))
        count = len(graph.written)
        joined = {op.outputs[0]: graph.arguments.index(op.inputs[0]) for op in graph.operations if op.name == JOIN}
        self._passed_on = {
            n: joined[slot] for n, slot in enumerate(graph.results) if slot in joined and not self._given
        }
        whole = [
            n for n, is_stacked in enumerate(self.results.stacked) if not (is_stacked or n + count in graph.targets)
        ]
        self._to_local = {
            n: as_result if n in self.updates else as_local for n in whole if self.group and not self._given
        }
        self.executor, self._agreement = self._prepare(partitioner, plan)
        for initializer in self.recording.initializers:
            executor, agreement = self._prepare(self._partition(with_layouts(initializer), None))
            programs = agreement.meet([values]) if agreement else ()
            executor([self.place(values)], programs)
        self.recording.release()
        if self._options and self._options.parallel and self._batches(traced) and traced.is_training:
            assert choose_parallelism is not None
            choose_parallelism(self)

    @property
    def has_its_options(self) -> bool:
        """Whether it was compiled for those that its strategy has now. The planner's choice outdates it."""
        return self._options is None or self._options is self._where.parallelism  # type: ignore[union-attr]

    @property
    def is_current(self) -> bool:
        """Whether no later step has given one of its variables another sharding."""
        return self.has_its_options and all(policy_of(own).is_provisional(own) for own in self._provisional)

    @property
    def settled(self) -> Signature:
        """The signature of the arguments once they lie as the step wants them, as its own results do."""
        return self.signature.with_shardings(self._shardings)

    def __call__(self, steps: Sequence[Sequence[Any]], is_agreed: bool = False) -> Any:
        """Run once for each list of arrays, and return the last results.

        Where the caller keeps the workers in agreement itself, they meet at the first call alone.
        """
        if self._agreement and not (is_agreed and self._programs):
            self._programs = self._agreement.meet(steps)
        shortage.latest = weakref.ref(self)
        try:
            placed = [self.place(steps[0])]
            placed += [self.place(values, (steps[0], placed[0])) for values in steps[1:]]
            arrays = self.executor(placed, self._programs)
            if not self._has_run and isinstance(self.executor, Executor):
                self.executor.wait(arrays)  # A CPU's error would show only in a result, and Keras's logs swallow it.
        except Exception as error:
            shortage.raise_explained(error, self)
        self._has_run = True
        for position, to_local in self._to_local.items():
            arrays[position] = to_local(arrays[position], self._where.mesh)  # type: ignore[union-attr]
        for result, argument in self._passed_on.items():
            keep_pieces(arrays[result], steps[-1][argument])
        if self.trained:
            supersede(map(steps[-1].__getitem__, self.trained))
        if self._agreement and not is_agreed:
            note_origin(arrays)
        return self.results.from_devices(arrays)

    def place(self, values: Sequence[Any], earlier: tuple[Sequence[Any], Sequence[Any]] | None = None) -> list[Any]:
        """The arrays on the devices. `earlier` has another step's, before and after."""
        if self._where is None:
            return list(values)
        placed = []
        for position, (value, sharding) in enumerate(zip(values, self._shardings, strict=True)):
            if earlier and earlier[0][position] is value:
                placed.append(earlier[1][position])
            elif isinstance(value, Spread):
                placed.append(value.stacked())
            else:
                placed.append(as_argument(value, self._where.mesh) if sharding is None else move(value, sharding))
        return placed

    def _batches(self, graph: Graph) -> list[Slot]:
        return list(itertools.compress(graph.arguments, self.signature.with_rows))

    def _with_options(self, graph: Graph, is_first: bool, calls_run: bool) -> tuple[Graph, Plan | None]:
        batches, group = self._batches(graph), self.group
        if group is None or not batches:
            owner = group or next(filter(None, (getattr(v, "_instep_group", None) for v in graph.written)), None)
            if owner is not None and graph.is_training:
                owner.parallelism.warn_if_idle(f"{self.name} gets no batch from strategy.distribute_dataset")
            return graph, None
        graph = rewrites.with_tokens_cut(graph, batches, group, is_first)
        if group.parallelism.pipeline > 1 and (plan := rewrites.in_stages(graph, batches, group, self.name, calls_run)):
            return graph, plan
        return rewrites.with_less_memory(graph, batches, group), None

    def _with_sparse_gradients(self, graph: Graph) -> Graph:
        """Parameter servers and model axes divide a table in ways of their own."""
        group, recorder = self._where, self.recording.recorder
        assert recorder is not None
        if executor_elsewhere is not None or (group is not None and group.mesh.model_axes):
            return graph
        if group is None or group.size == 1:
            return with_sparse_gradients(graph, (), 1)
        flags, replicas = (
            (self.signature.stacked, group.size) if recorder.uses_replicas else (self.signature.with_rows, 1)
        )
        return with_sparse_gradients(graph, list(itertools.compress(graph.arguments, flags)), replicas)

    def _find_mesh(self) -> ReplicaGroup | None:
        """A function may use a mesh and no strategy. It is then one replica, and its results lie as they come."""
        jax_mesh = one_mesh([*meshes_of(self.variables), *self.signature.meshes])
        if jax_mesh is None or self.group is not None:
            return self.group
        mesh, workers = DeviceMesh(jax_mesh), job.workers() if jax_mesh.is_multi_process else ProcessGroup()
        return ReplicaGroup(None, mesh.leaders, workers, Bucketing(), given_mesh=mesh)

    def _partition(self, graph: Graph, results: Signature | None) -> Partitioner:
        recorder, group = self.recording.recorder, self._where
        assert recorder is not None
        if group is None or not recorder.uses_replicas or group.size == 1:
            return GlobalBatch(graph, group, itertools.compress(graph.arguments, self.signature.with_rows))
        if any(operation.name == JOIN for operation in graph.operations):
            raise InputError(
                f"{self.name} computes on a distributed batch as one array, and also calls strategy.run, reduce, "
                "gather or local_results, which work on each replica's piece. Do one or the other: move that "
                "computation into the function that strategy.run calls, or leave those calls out and write code for "
                "one device."
            )
        return EachReplica(graph, group, self.signature.stacked, results.stacked if results else [])

    def _prepare(self, partitioner: Partitioner, plan: Plan | None = None) -> tuple[Any, CallAgreement | None]:
        group, recorder = self._where, self.recording.recorder
        assert recorder is not None
        if executor_elsewhere is not None and any(map(keras_state.is_elsewhere, self.variables)):
            return executor_elsewhere(partitioner.graph), None
        executor = Executor(partitioner, group, self.name, self._show, plan)
        if group is None or group.workers.count == 1:
            return executor, None
        # In code for one device an argument is one value. In `run` each worker may bring its own, unless that is state.
        if not isinstance(partitioner, GlobalBatch):
            return executor, CallAgreement(partitioner, group.workers, self.name, recorder.notes, self.updates.values())
        plain = [n for n, is_stacked in enumerate(self.signature.stacked) if not is_stacked]
        numbers = [own.value for own in self.signature.fixed if isinstance(own.value, int | float)]
        return executor, CallAgreement(partitioner, group.workers, self.name, recorder.notes, plain, numbers)

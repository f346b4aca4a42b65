"""An `instep.function` as a worker runs it: choose rows, pull, compute, push."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.adapters.jaxprs import Operation, Slot, prune
from instep.engine.graph import Graph, in_place_of, replay
from instep.servers import lookups, updates
from instep.servers.copies import Copies, proxy_of
from instep.servers.partitions import Partition
from instep.servers.update_rules import Change

import jax
import numpy as np


class WorkerProgram:
    """It stands in for the engine's `Executor`. Variables that the worker made for itself stay with it."""

    def __init__(self, copies: Copies, graph: Graph, momenta: Mapping[int, float]) -> None:
        """`momenta` has, by key, that of the optimizer that trains a variable."""
        self._copies, self._graph = copies, (graph := updates.simplified(graph))
        self._variables = graph.variables
        proxies = {slot: proxy for slot, variable in self._variables.items() if (proxy := proxy_of(variable))}
        self._keys = {slot: proxy.key for slot, proxy in proxies.items()}
        self._partitions = {slot: proxy.partition for slot, proxy in proxies.items()}
        self._tables = lookups.find_tables(graph, set(proxies), {s for s, p in proxies.items() if p.is_optimizer_state})
        self._table_of = {slot: table for table in self._tables for slot in table.slots}
        self._lookups = {table: (table.lookups, table.capacity) for table in self._tables}
        self._updates = updates.find_updates(graph, self._partitions, self._table_of)
        self._local = {old: new for old, new in graph.changes if old not in proxies}
        pushed = [slot for update in self._updates for slot in update.pushed]
        self._indices = _Stage(graph, [slot for table in self._tables for slot, _ in table.lookups], [], effects=False)
        self._main = _Stage(graph, [*pushed, *self._local.values(), *graph.results], self._tables, effects=True)
        needed = dict.fromkeys(slot for slot in (*self._indices.inputs, *self._main.inputs) if slot in self._variables)
        self._whole = [slot for slot in needed if slot in proxies and slot not in self._table_of]
        self._by_rows = [slot for slot in needed if slot in self._table_of]
        self._own = [slot for slot in needed if slot not in proxies]
        self._written = {self._keys[old] for old, _ in graph.changes if old in proxies}
        moved = {slot for update in self._updates for slot in update.moved}.intersection(self._whole)
        self._momenta = {key: momenta[key] for slot, key in self._keys.items() if slot in moved and key in momenta}
        changing = {old for old, _ in graph.changes if old in proxies}
        self._reads_changes = tuple(
            not changing.isdisjoint(_Stage(graph, own, [], effects=False).inputs) for own in (pushed, graph.results)
        )

    def __call__(self, steps: Sequence[list[Any]], _: object = ()) -> list[Any]:
        return [self._step(arguments) for arguments in steps][-1]

    def _step(self, arguments: list[Any]) -> list[Any]:
        copies, keys = self._copies, self._keys
        values = dict(zip(self._graph.arguments, arguments, strict=True))
        values.update(zip(self._whole, copies.pull([(keys[s], self._partitions[s]) for s in self._whole]), strict=True))
        values.update((slot, keras_state.own_value(self._variables[slot])) for slot in self._own)
        choices = self._choose_rows(values)
        outputs = iter(self._main(values, [(own.places, np.int32(len(own.rows))) for own in choices.values()]))
        changes: list[list[Change]] = [[] for _ in range(copies.servers)]
        for update in self._updates:
            pushed = [np.asarray(next(outputs)) for _ in update.pushed]
            self._address(update, pushed, choices.get(self._table_of.get(update.written[0])), changes)  # type: ignore[arg-type]
        for slot in self._local:
            keras_state.set_own_value(self._variables[slot], next(outputs))
        copies.momenta |= self._momenta
        copies.push(changes, self._written, self._reads_changes)
        return list(outputs)

    def _choose_rows(self, values: dict[Slot, Any]) -> dict[lookups.Table, lookups.Choice]:
        """Also put the chosen rows in `values`."""
        if not self._tables:
            return {}
        indices, choices = map(np.asarray, self._indices(values, [])), {}
        for table, (own, capacity) in self._lookups.items():
            choices[table] = lookups.Choice(table, [next(indices) for _ in own], [clips for _, clips in own], capacity)
        wanted = [
            (self._keys[slot], self._partitions[slot], choices[table].rows, self._lookups[table][1])
            for slot, table in ((slot, self._table_of[slot]) for slot in self._by_rows)
        ]
        values.update(zip(self._by_rows, self._copies.pull_rows(wanted), strict=True))
        return choices

    def _address(
        self,
        update: updates.Update,
        pushed: list[np.ndarray],
        choice: lookups.Choice | None,
        changes: list[list[Change]],
    ) -> None:
        """Add an update to each server's changes."""
        partition: Partition = self._partitions[update.written[0]]
        is_cut = [bool(slot.shape) and slot.shape[0] == partition.shape[0] for slot in update.pushed]
        whole = ((shard, slice(shard.start, shard.stop)) for shard in partition.shards)
        for shard, span in whole if choice is None else partition.spans(choice.rows):
            read, written = (
                tuple((self._keys[slot], shard.start if slot.shape else 0) for slot in slots)
                for slots in (update.read, update.written)
            )
            own = [array[span] if cut else array for array, cut in zip(pushed, is_cut, strict=True)]
            rows = None if choice is None else choice.rows[span] - shard.start
            changes[shard.server].append(Change(update.rule, read, written, own, rows))


class _Stage:
    """The part of a graph that gives `outputs`, compiled. It works on the chosen rows of `tables`."""

    def __init__(self, graph: Graph, outputs: list[Slot], tables: Sequence[lookups.Table], effects: bool) -> None:
        operations = prune(graph.operations, outputs, effects)
        used = {*outputs, *(slot for operation in operations for slot in operation.inputs)}
        self.inputs = [slot for slot in graph.inputs if slot in used]

        def step(inputs: list[Any], choices: list[Any]) -> list[Any]:
            special: dict[Operation, Callable[..., list[Any]]] = {}
            for table, choice in zip(tables, choices, strict=True):
                special.update(lookups.rewrites(table, *choice))
            own = [in_place_of(op, special[op]) if op in special else op for op in operations]
            values = replay(own, self.inputs, outputs, inputs)
            return [jax.numpy.asarray(value, slot.dtype) for value, slot in zip(values, outputs, strict=True)]

        self._compiled = jax.jit(step)

    def __call__(self, values: Mapping[Slot, Any], choices: list[Any]) -> list[Any]:
        return self._compiled([values[slot] for slot in self.inputs], choices)  # type: ignore[no-any-return]

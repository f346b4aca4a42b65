"""Join the launchers of several hosts. The first leads, and the others carry out its orders on their own workers.

An order carries addresses and numbers. Each host runs only the program on its own command line.
"""

import contextlib
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import ClusterError, InputError
from instep.cluster import keys, network, transport
from instep.cluster.detection import find_cluster
from instep.cluster.launch.environment import LAUNCH, LOOPBACK
from instep.cluster.launch.group import Group
from instep.cluster.membership import Membership
from instep.cluster.spec import DEFAULT_PORT, Address
from instep.cluster.wire import Wire

_SILENCE_SECONDS = 30.0  # after which a link counts as cut
_PATIENCE_SECONDS = 10.0


@dataclass(frozen=True)
class Hosts:
    """The job's machines, and which of them this is. Only the first one's port is used."""

    addresses: tuple[Address, ...] = (Address(LOOPBACK, DEFAULT_PORT),)
    index: int = 0
    evaluators: tuple[str, ...] = ()  # the tasks of TF_CONFIG that stay apart
    is_evaluator: bool = False

    @classmethod
    def find(cls, listed: str | None, index: int | None) -> "Hosts":
        """From --hosts and --host-index, or else from TF_CONFIG or the scheduler that started this launcher."""
        if listed is None:
            if index is not None:
                raise InputError("--host-index needs the list that it counts in. Add --hosts first,second,...")
            return cls() if LAUNCH in os.environ else cls._of_cluster()  # A worker's own launcher stays here.
        entries = [entry.strip() for entry in listed.split(",")]
        has_port = [entry.rpartition(":")[2].isdecimal() and ":" in entry for entry in entries]
        addresses = tuple(
            Address.parse(e if p else f"{e}:{DEFAULT_PORT}") for e, p in zip(entries, has_port, strict=True)
        )
        own = [n for n, address in enumerate(addresses) if network.is_here(address.host)] if index is None else [index]
        if len(own) != 1 or not 0 <= own[0] < len(addresses):
            problem = f"{len(own)} of --hosts are this machine" if index is None else f"--host-index is {index}"
            raise InputError(
                f"{problem}. Give this launcher's place in the list: --host-index 0 to {len(entries) - 1}."
            )
        return cls(addresses, own[0])

    @classmethod
    def _of_cluster(cls) -> "Hosts":
        with warnings.catch_warnings(record=True, action="always") as notes:
            resolver = find_cluster()
        for note in notes:
            print(f"instep: {note.message}", file=sys.stderr)
        members, evaluators = (
            Membership.resolve(resolver),
            tuple(resolver.cluster_spec().as_dict().get("evaluator", ())),
        )
        if members is None:
            return cls(evaluators=evaluators, is_evaluator=resolver.task_type == "evaluator")
        return cls(members.addresses, members.rank, evaluators)

    def name(self, index: int) -> str:
        return f"host {index} ({self.addresses[index].host})"

    @property
    def mark(self) -> list[str]:
        """What the launchers of one job have in common."""
        return ["instep launch 1", *(address.host for address in self.addresses)]


class Followers:
    """The leader's links to the other hosts. One that fails to answer is forgotten, until it dials again."""

    def __init__(self, group: Group, hosts: Hosts) -> None:
        self.count, self.name = len(hosts.addresses), hosts.name
        self.workers = {0: group.workers}  # of each host that has ever come
        self._group, self._hosts = group, hosts
        self._wires: dict[int, Wire] = {}
        self._listener = None
        if hosts.addresses[1:]:
            key = keys.job_key()
            self._listener = transport.Listener(transport.bind(group.ip, hosts.addresses[0].port, hosts.name(0)), key)

    @property
    def present(self) -> list[int]:
        return [0, *sorted(self._wires)]

    def absence(self, names: str, seconds: float) -> str:
        """The cause and the repair, for hosts that stayed away."""
        assert self._listener is not None
        repair = f"Start instep launch on every host with the same --hosts, and let it reach {self._listener.address}."
        return f"{names} did not join within {seconds:g} s. {self._listener.refusal or repair}"

    def await_hosts(self, wanted: Sequence[int], seconds: float) -> list[int]:
        """Admit whoever dials, until these hosts are here. Return those that stayed away."""
        start, warned = time.monotonic(), False
        while True:
            self._admit()
            reports = self.order("report").values()
            absent, waited = [index for index in wanted if index not in self.present], time.monotonic() - start
            if not absent or waited > seconds or any(report["signals"] for report in reports):
                return absent
            if waited > _PATIENCE_SECONDS and not warned:
                self._group.say(f"waiting up to {seconds:g} s for {', '.join(map(self._hosts.name, absent))}")
                warned = True
            time.sleep(0.1)

    def order(self, name: str, *arguments: Any) -> dict[int, Any]:
        """Call a method of every host's `Group`, and return the answers by host."""
        for wire in self._wires.values():
            with contextlib.suppress(OSError):
                wire.send([name, *arguments], seconds=_SILENCE_SECONDS / 2)
        answers = {0: getattr(self._group, name)(*arguments)}
        deadline = time.monotonic() + _SILENCE_SECONDS / 2  # so that the other followers do not give up meanwhile
        for index, wire in sorted(self._wires.items()):
            with contextlib.suppress(OSError):
                if (answer := wire.receive(deadline - time.monotonic())) is not None:
                    answers[index] = answer[0]
                    continue
            self._wires.pop(index).close()
        return answers

    def dismiss(self, code: int) -> None:
        """End the other launchers with the job's exit code."""
        self._admit()
        for wire in self._wires.values():
            with contextlib.suppress(OSError), wire.link:
                wire.send(["exit", code], seconds=_SILENCE_SECONDS / 2)
        if self._listener is not None:
            self._listener.close()

    def _admit(self) -> None:
        while self._listener is not None and (arrival := self._listener.accept(0)):
            self._greet(*arrival)

    def _greet(self, wire: Wire, greeting: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            mark, index, workers = greeting
            if mark != self._hosts.mark:
                wire.send(
                    ["refuse", f"The launcher there has --hosts {','.join(self._hosts.mark[1:])}. Give the same."]
                )
            elif index in self._wires and index in self.order("report"):
                wire.send(["refuse", f"Host {index} has joined already. Give each launcher its own --host-index."])
            else:
                self._wires[index], self.workers[index] = wire, int(workers)
                return
        wire.close()


def follow(group: Group, hosts: Hosts, join_timeout: float) -> int:
    """Carry out the leader's orders, and return the job's exit code. After a cut, dial again."""
    leader, deadline = hosts.addresses[0], time.monotonic() + join_timeout
    key, greeting = keys.job_key(), [hosts.mark, hosts.index, group.workers]
    while not group.signals:
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The launcher of {hosts.name(0)} did not answer on port {leader.port} within {join_timeout:g} s. "
                "Start instep launch there with the same --hosts, open that port, or raise --join-timeout."
            )
        if (wire := transport.dial(leader, hosts.addresses, key, greeting)) is None:
            time.sleep(0.2)
            continue
        has_joined = False
        with wire.link, contextlib.suppress(OSError):
            # A leader that is running without this host answers at its next restart, or at the end.
            while (order := _next_order(wire, group, _SILENCE_SECONDS if has_joined else join_timeout)) is not None:
                name, *arguments = order
                if name == "exit":
                    return int(arguments[0])
                if name not in Group.ORDERS:
                    raise InputError(f"{leader} does not take this launcher. {arguments[0]}")
                has_joined = True
                wire.send([getattr(group, name)(*arguments)], seconds=_SILENCE_SECONDS)
        if has_joined:
            group.end(signal.SIGKILL)
            group.say(f"lost the link to {hosts.name(0)}. Trying again for {join_timeout:g} s.")
            deadline = time.monotonic() + join_timeout
    return 128 + group.signals[0]


def _next_order(wire: Wire, group: Group, seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while (order := wire.receive(0.02)) is None and time.monotonic() < deadline:
        group.relay(0)
        if group.signals:  # A leader that is listening will hear of it at once.
            deadline = min(deadline, time.monotonic() + 5)
    return order

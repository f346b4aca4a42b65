"""The machines of a job, and what the launchers on them must have in common."""

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from instep.base.digests import short_digest
from instep.base.errors import InputError
from instep.cluster import network
from instep.cluster.detection import find_cluster
from instep.cluster.launch.environment import LAUNCH, LOOPBACK
from instep.cluster.membership import Membership
from instep.cluster.spec import DEFAULT_PORT, Address

SCRIPT = "script, with the checksum"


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

    def address(self, index: int) -> Address:
        """Where that host's launcher listens while it leads."""
        return Address(self.addresses[index].host, self.addresses[0].port)

    def marks(self, program: Sequence[str]) -> dict[str, str]:
        """By the words with which a refusal names each."""
        marks = {"--hosts": ",".join(address.host for address in self.addresses)}
        for name in ("instep", "jax", "keras") if self.addresses[1:] else ():
            marks[f"version of {name}"] = importlib.metadata.version(name)
        text = repr(program).encode() if program[0] == "-m" else Path(program[0]).read_bytes()
        return marks | {SCRIPT: short_digest(text)}

"""The links between launchers. One leads, and the others carry out its orders on their own workers.

An order carries addresses and numbers. Each host runs only the program on its own command line.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.cluster import keys, transport
from instep.cluster.launch.group import Group
from instep.cluster.launch.hosts import Hosts
from instep.cluster.lease import TRUSTED_SHARE
from instep.cluster.wire import Wire

_BUSY_SECONDS = 120.0  # for a launcher that is alive to answer, or to give an order
_ALIVE, _WELCOME, _EXIT, _REFUSE, _RESIGN = "alive", "welcome", "exit", "refuse", "resign"


class _Link:
    """A thread shows the other end that this one is alive, whatever it is busy with."""

    def __init__(self, wire: Wire, timeout: float) -> None:
        self.wire, self._timeout = wire, timeout
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._show_life, name="instep-link", daemon=True).start()

    def send(self, *frame: Any) -> None:
        """A failure shows in the answer."""
        with self._lock, contextlib.suppress(OSError):
            self.wire.send(frame, seconds=self._timeout)

    def answer(self, asked: float) -> list[Any] | None:
        """The next frame with something to say, unless the other end has been silent for too long."""
        heard = asked
        with contextlib.suppress(OSError):
            while heard - asked < _BUSY_SECONDS and (
                frame := self.wire.receive(heard + self._timeout - time.monotonic())
            ):
                if frame != [_ALIVE]:
                    return list(frame)
                heard = time.monotonic()
        return None

    def close(self) -> None:
        self._is_closed.set()
        with self._lock:
            self.wire.close()

    def _show_life(self) -> None:
        while not self._is_closed.wait(self._timeout / 5):
            self.send(_ALIVE)


class Followers:
    """The leader's end. A host that fails to answer is forgotten, until it dials again."""

    def __init__(self, group: Group, hosts: Hosts, marks: Mapping[str, str], timeout: float) -> None:
        self.count, self.name = len(hosts.addresses), hosts.name
        self.workers = {hosts.index: group.workers}  # of each host that has ever come
        self.arrived: set[int] = set()  # those whose launchers are new to the job, until the leader clears this
        self.starts = 0  # the most that any has seen
        self._group, self._hosts, self._marks, self._timeout = group, hosts, marks, timeout
        self._links: dict[int, _Link] = {}
        self._listener = None
        if hosts.addresses[1:]:
            key, port = keys.job_key(), hosts.address(hosts.index).port
            self._listener = transport.Listener(transport.bind(group.ip, port, hosts.name(hosts.index)), key)

    @property
    def present(self) -> list[int]:
        return sorted([self._hosts.index, *self._links])

    def absence(self, names: str, seconds: float) -> str:
        """The cause and the repair, for hosts that stayed away."""
        assert self._listener is not None
        repair = f"Start instep launch on every host with the same --hosts, and let it reach {self._listener.address}."
        return f"{names} did not join within {seconds:g} s. {self._listener.refusal or repair}"

    def admit(self) -> None:
        """Those who have dialled."""
        while self._listener is not None and (arrival := self._listener.accept(0)):
            self._greet(*arrival)

    def order(self, name: str, *arguments: Any) -> dict[int, Any]:
        """Call a method of every host's `Group`, and return the answers by host."""
        asked = time.monotonic()
        for link in self._links.values():
            link.send(name, *arguments)
        answers = {self._hosts.index: getattr(self._group, name)(*arguments)}
        for index, link in list(self._links.items()):
            if (answer := link.answer(asked)) is None:
                self._links.pop(index).close()
            else:
                answers[index] = answer[1]
        return dict(sorted(answers.items()))

    def send_away(self, host: int, code: int, reason: str = "") -> None:
        """End one launcher."""
        if (link := self._links.pop(host, None)) is not None:
            link.send(*((_REFUSE, reason) if reason else (_EXIT, code)))
            _part(link)

    def dismiss(self, code: int | None, pause: float = 0.0) -> None:
        """End the other launchers with the job's exit code. Without one, they look for a leader after the `pause`."""
        self.admit()
        if self._listener is not None:
            self._listener.close()
        for link in self._links.values():
            link.send(*((_RESIGN, pause) if code is None else (_EXIT, code)))
        for link in self._links.values():
            _part(link)
        self._links = {}

    def _greet(self, wire: Wire, greeting: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError, LookupError):
            marks, index, workers, launch, starts = greeting
            name, record = self.name(index), self._group.record
            if other := next((key for key, own in self._marks.items() if marks.get(key) != own), None):
                reason = f"It has the {other} {dict(marks).get(other)}, and the job has {self._marks[other]}."
                self._group.say(f"refusing {name}. {reason}")
                wire.send([_REFUSE, f"{reason} Give every host the same."], seconds=self._timeout)
            elif index == self._hosts.index or (index in self._links and index in self.order("report")):
                reason = f"Host {index} has joined already. Give each launcher its own --host-index."
                wire.send([_REFUSE, reason], seconds=self._timeout)
            else:
                self.workers[index], self._links[index] = int(workers), _Link(wire, self._timeout)
                self._links[index].send(_WELCOME, self._timeout)
                if record is not None and launch == record.launch:
                    self.starts = max(self.starts, starts)
                else:
                    self.arrived.add(index)
                return
        wire.close()


def _part(link: _Link) -> None:
    """To close a socket with something unread in it would throw away the last words."""
    with contextlib.suppress(OSError):
        deadline = time.monotonic() + 1
        while link.wire.receive(deadline - time.monotonic()) is not None and time.monotonic() < deadline:
            pass
    link.close()


def greeting_of(group: Group, marks: Mapping[str, str]) -> Sequence[Any]:
    """What a launcher says when it dials."""
    record = group.record
    return [marks, group.host_index, group.workers, record and record.launch, record.starts if record else 0]


class Dismissed(Exception):
    """The leader has ended this launcher."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class Resigned(Exception):
    """The leader lets another host lead. This one is not to try for `pause` seconds."""

    def __init__(self, pause: float) -> None:
        super().__init__(pause)
        self.pause = pause


def follow(group: Group, wire: Wire, leader: str, patience: float) -> bool:
    """Carry out orders for as long as the link holds, and return whether there were any.

    This host's workers have ended before the leader takes it for lost.
    """
    link, silence, heard = None, patience, time.monotonic()
    deadline = heard + _BUSY_SECONDS
    try:
        while (now := time.monotonic()) < min(heard + silence, deadline):
            if (order := wire.receive(0)) is None:
                group.relay(0.1, beside=wire.link)
                # A leader that is listening hears of a signal at once.
                deadline = min(deadline, now + 5) if group.signals else deadline
                continue
            (name, *arguments), heard = order, time.monotonic()
            if name == _WELCOME:
                link, silence = _Link(wire, arguments[0]), TRUSTED_SHARE * arguments[0]
            elif name in (_EXIT, _RESIGN):
                raise (Dismissed if name == _EXIT else Resigned)(arguments[0])
            elif name in Group.ORDERS and link is not None:
                link.send("answer", getattr(group, name)(*arguments))
                heard = time.monotonic()
                deadline = heard + _BUSY_SECONDS
            elif name != _ALIVE:
                raise InputError(f"The job, which {leader} leads, refuses this host. {arguments[0]}")
    except OSError:
        pass
    finally:
        group.end(signal.SIGKILL)
        (link or wire).close()
    return link is not None

"""Turn the names of a job's hosts into IP addresses, and find the one on which this machine takes part."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Iterable, Sequence

from instep.base.errors import ClusterError
from instep.cluster.spec import Address


def resolve(host: str) -> list[str]:
    """A host's addresses, IPv4 first, and loopback only if it has no other. A name may not exist yet."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    ips = sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=family)
    ips = [ip for ip in ips if not ip.startswith("fe80:")]  # Such an address means nothing without its interface.
    return [ip for ip in ips if not is_loopback(ip)] or ips


def locate(host: str, job: Sequence[Address]) -> list[str]:
    """Where to find one of a job's hosts. Debian has a machine's own name stand for loopback, unlike its neighbours."""
    ips = resolve(host)
    if not ips or not is_loopback(ips[0]):
        return ips
    others = _other_hosts(host, job)
    return _sources(others) or (ips if all(others) else [])


def own_ip(job: Sequence[Address], index: int, seconds: float) -> str:
    """The one address that this machine listens on, as the job's host `index`. It waits for names to appear."""
    host, deadline = job[index].host, time.monotonic() + seconds
    while True:
        # A name that is not this machine's may be that of a proxy or a service which leads here.
        if ips := list(filter(_is_own, locate(host, job))) or _sources(_other_hosts(host, job)):
            is_dual = family(ips[0]) != family(ips[-1])
            needs_six = is_dual and any(own and ":" in own[0] for own in _other_hosts(host, job))
            return ips[-1] if needs_six else ips[0]
        if time.monotonic() > deadline:
            hosts = ", ".join(dict.fromkeys(address.host for address in job))
            raise ClusterError(
                f"This process is to run on {host}, and the job's hosts ({hosts}) do not show which of this machine's "
                "addresses that is. Correct the names, or list the hosts by their addresses."
            )
        time.sleep(0.2)


def source_towards(ip: str) -> str | None:
    """This machine's address on the route to `ip`, if there is one. Nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(family(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 1))
        return str(probe.getsockname()[0])
    return None


def address_of(ip: str, port: int) -> Address:
    """An IPv6 address gets its brackets."""
    return Address(f"[{ip}]" if ":" in ip else ip, port)


def free_port(ip: str) -> int:
    """A port that nothing listens on now."""
    with socket.socket(family(ip)) as probe:
        probe.bind((ip, 0))
        return int(probe.getsockname()[1])


def port_of_job(number: int) -> int:
    """The first of 16 ports that other numbers seldom get. They lie below those that Linux hands out by itself."""
    return 16384 + number % 1009 * 16


def family(ip: str) -> socket.AddressFamily:
    """IPv4 or IPv6."""
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def is_here(host: str) -> bool:
    """Whether the name or the address is this machine's."""
    return any(map(_is_own, resolve(host)))


def is_loopback(host: str) -> bool:
    """Whether it is plain from the name that only this machine can reach it."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _is_own(ip: str) -> bool:
    try:
        return bool(free_port(ip))
    except OSError:
        return False


def _other_hosts(host: str, job: Sequence[Address]) -> list[list[str]]:
    return [resolve(other) for other in dict.fromkeys(address.host for address in job) if other != host]


def _sources(hosts: Iterable[Sequence[str]]) -> list[str]:
    """This machine's address on the way to the first of these that lies beyond loopback."""
    sources = (source_towards(ip) for ips in hosts for ip in ips if not is_loopback(ip))
    return next(([source] for source in sources if source), [])

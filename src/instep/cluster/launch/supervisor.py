"""Run a job: on this machine and any others, on a Ray cluster, or beside parameter servers."""

import dataclasses
import os
from collections.abc import Sequence

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import keys, network, ray_session
from instep.cluster.detection import is_one_of_several
from instep.cluster.launch.election import Candidate, lead
from instep.cluster.launch.environment import LAUNCH, MAX_WORKERS, Role, coordinator
from instep.cluster.launch.followers import Followers
from instep.cluster.launch.group import Group
from instep.cluster.launch.hosts import SCRIPT, Hosts
from instep.cluster.launch.job_folder import JobFolder
from instep.cluster.launch.ray_hosts import RayHosts, RayPlacement
from instep.cluster.launch.record import Record
from instep.cluster.launch.supervision import Supervision


def launch(program: Sequence[str], workers: int, rules: Supervision | None = None, hosts: Hosts | None = None) -> int:
    """Run `python PROGRAM` as `workers` processes on this host, and return the exit code."""
    rules, hosts = rules or Supervision(), hosts or Hosts()
    whole_number("--workers", workers, 1, MAX_WORKERS)
    if hosts.is_evaluator:
        alone = dataclasses.replace(rules, min_workers=None, max_workers=None, job_dir=None, snapshot_every=None)
        return _launch_once(program, Role("evaluator", {"TF_CONFIG": os.environ["TF_CONFIG"]}), alone)
    ip, is_alone = network.own_ip(hosts.addresses, hosts.index, rules.join_timeout), not hosts.addresses[1:]
    # A job on one machine needs nothing that others know, and so gets a key of its own.
    key, record = keys.new_key() if is_alone else None, _record_of(program, hosts)
    with Group(program, workers, ip, hosts.index, key=key, evaluators=hosts.evaluators) as group:
        identity = repr([record.marks[SCRIPT], *program[1:]])
        names = [str(hosts.address(index)) for index in range(len(hosts.addresses))]
        group.folder = JobFolder(rules.job_dir, names, identity, rules.host_timeout) if rules.may_restart else None
        if hosts.index or (rules.is_elastic and not is_alone):
            return Candidate(group, hosts, rules, record).run()
        if group.folder and rules.is_elastic:
            group.folder.check() if rules.job_dir else None
            record.seed = (group.folder.read() or record).seed
        return lead(group, Followers(group, hosts, record.marks, rules.host_timeout), rules, record, elects=False)


def launch_on_ray(program: Sequence[str], workers: int, rules: Supervision, placement: RayPlacement) -> int:
    """The same, wherever a Ray cluster has room."""
    _check_is_alone("--ray")
    group = Group(program, 0)
    followers = RayHosts(group, program, workers, placement, rules.host_timeout)
    with group:
        return lead(group, followers, rules, _record_of(program, Hosts()), elects=False)


def launch_coordinator(
    program: Sequence[str], workers: int, servers: int, rules: Supervision, ray_address: str | None
) -> int:
    """Run it once, as the coordinator of parameter servers and workers that it starts itself."""
    _check_is_alone("--ps")
    ray_session.check_usable(ray_address)
    return _launch_once(program, coordinator(workers, servers, ray_address), rules)


def _check_is_alone(flag: str) -> None:
    if LAUNCH not in os.environ and is_one_of_several():
        raise InputError(
            f"TF_CONFIG or a scheduler makes this launcher one of several, and with {flag} each would train a model of "
            "its own. Start it once, with TF_CONFIG={} if it stays in such a task."
        )


def _launch_once(program: Sequence[str], role: Role, rules: Supervision) -> int:
    with Group(program, 1, role=role) as group:
        record = _record_of(program, Hosts())
        return lead(group, Followers(group, Hosts(), record.marks, rules.host_timeout), rules, record, elects=False)


def _record_of(program: Sequence[str], hosts: Hosts) -> Record:
    return Record(program="instep" if program[0] == "-m" else program[0], marks=hosts.marks(program))

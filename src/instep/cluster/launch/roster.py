"""Choose the workers of the next start."""

from collections.abc import Collection, Mapping

from instep.cluster.launch.record import Place, Record
from instep.cluster.launch.supervision import Supervision


def choose(
    record: Record, rules: Supervision, hosts: Mapping[int, int], without: Collection[Place] = ()
) -> list[Place]:
    """In the order of their ranks. `hosts` has the number of workers that each can run.

    A host that joins an elastic job comes last, so the chief stays where it is. A worker that was dropped comes back
    only if the job cannot go on otherwise.
    """
    order = dict.fromkeys([*(record.seniority if rules.is_elastic else ()), *sorted(hosts)])
    places = [(host, n) for host in order for n in range(hosts.get(host, 0)) if (host, n) not in without]
    wanted = [place for place in places if list(place) not in record.dropped]
    if len(wanted) < rules.least and not without:
        wanted += [place for place in places if place not in wanted][: rules.least - len(wanted)]
    count = int(min(len(wanted), rules.most))
    while count in record.uneven:
        count -= 1
    return wanted[:count]

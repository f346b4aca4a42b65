"""Rounds between workers that hand on each other's messages, and the links that carry arrays. These need no JAX."""

from helpers import on_hosts, script

START = """
    import os, time
    from pathlib import Path
    from instep.base.errors import ClusterError, PeerError
    from instep.cluster import links
    from instep.cluster.membership import Membership
    from instep.cluster.process_group import ConnectedGroup
    from instep.cluster.resolvers import TFConfigClusterResolver

    members = Membership.resolve(TFConfigClusterResolver())
    workers = ConnectedGroup(members.names, members.rank, links.connect(members, 60)[1])
    rank, count = workers.rank, workers.count

    def error_of(work):
        try:
            with workers.joint_work():
                work()
        except Exception as error:
            return str(error)
"""


def check(count, program):
    for done in on_hosts(count, script(START, program, "os._exit(0)"), timeout=100):
        assert done.returncode == 0, done.stderr


def test_values_bytes_failures_and_files():
    check(
        6,
        """
        for values in ([1, True, 1.0, None, "null", {"a": [1]}], [0] * 6, [0, 0, 1, 1, 0, 0]):
            assert repr(workers.gather("values", values[rank])) == repr(values)
        found = workers.exchange("bytes", rank, b"x" * 100_000 * rank, to={1, 4})
        assert found == [(n, b"x" * 100_000 * n * (rank in (1, 4, n))) for n in range(6)]
        for failing in ([0], [5], [2, 3]):
            error = error_of(lambda: 1 / 0 if rank in failing else workers.exchange("a failure", None, b"x"))
            assert "division by zero" in error and (rank in failing or f"worker {failing[0]} failed" in error), error
            assert workers.gather("afterwards", rank) == list(range(6))
        assert "out of step" in error_of(lambda: workers.gather("here" if rank == 3 else "there"))
        workers.write_once("shared", Path(f"shared by {rank}").touch)
        if rank == 2:  # The chief goes on to the next round, and sends this worker nothing of its own in that.
            workers.write_once("own", Path("own").touch)
        workers.gather("the files")
        assert sorted(path.name for path in Path().glob("[so][hw]*")) == ["own", "shared by 0"]
        """,
    )


def test_the_worker_that_is_late_or_gone_is_named_and_not_one_that_waits_for_it():
    check(
        7,
        """
        workers.gather("the start")
        if rank == 4:
            time.sleep(3)
            os._exit(0)
        with workers.waiting_at_most(0.5):
            error = error_of(lambda: workers.gather("late"))
        assert error.startswith("worker 4 did not answer"), error
        time.sleep(3)
        """,
    )
    check(
        7,
        """
        workers.gather("the start")
        if rank != 4:
            assert (error := error_of(lambda: workers.gather("gone"))).startswith("worker 4 has gone"), error
            time.sleep(1)
        """,
    )


def test_arrays_travel_in_any_order_and_a_lost_worker_is_named():
    check(
        3,
        """
        import numpy as np
        from instep.cluster.data_links import open_data_links
        data = open_data_links(members, workers, 60)
        parts = {size: np.arange(3 * size, dtype="float32").reshape(3, size) for size in (0, 5, 100_001)}
        sums = {size: data.all_reduce((size, 0), parts[size][rank], sum) for size in np.roll(list(parts), rank)}
        for size, blocks in sums.items():
            np.testing.assert_array_equal(sum(blocks.result(30)), parts[size].sum(0))
        assert data.sent_bytes < 1.34 * 4 * 100_001 + 100  # as round a ring
        part = np.ones(3 * 2**14, "float32")  # Its stretches are small messages, and these fill the sockets.
        for blocks in [data.all_reduce((2, serial), part, sum) for serial in range(400)]:
            assert (sum(blocks.result(60)) == 3).all()
        workers.gather("the end")
        if rank != 1:
            assert "worker 1 has gone" in str(data.all_reduce((1, 1), parts[5][rank], sum).exception(30))
            time.sleep(1)
        """,
    )

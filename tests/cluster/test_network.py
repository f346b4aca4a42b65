"""The job's key, and what becomes of those who lack it. Two loopback addresses stand for two machines."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import instep
from instep.cluster import firewall, keys, network, transport
from instep.cluster.spec import Address

import psutil
import pytest
import strangers
from helpers import INSTEP, launch, script
from training.parts import eventually


@pytest.fixture
def home(monkeypatch, tmp_path):
    """The path of the key of a user who has none yet."""
    monkeypatch.delenv("INSTEP_KEY")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".config/instep/key"


@pytest.fixture
def listener():
    with transport.Listener(transport.bind("127.0.0.1", 0, "the test"), keys.job_key()) as own:
        yield own


def dial(listener, greeting):
    return transport.dial(listener.address, [listener.address], keys.job_key(), greeting)


def test_many_first_uses_at_once_make_one_key_that_only_its_owner_can_read(home):
    start = threading.Barrier(16)
    with ThreadPoolExecutor(16) as pool:
        found = set(pool.map(lambda _: (start.wait(), keys.job_key())[1], range(16)))
    assert found == {home.read_text().strip()}
    assert (list(home.parent.iterdir()), home.stat().st_mode & 0o777) == ([home], 0o600)


def test_a_key_that_is_open_weak_or_homeless_is_refused(home, monkeypatch):
    key = keys.job_key()
    home.chmod(0o644)
    with pytest.raises(instep.InputError, match=f"chmod 600 {home}") as refusal:
        keys.job_key()
    assert key not in str(refusal.value)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))
    with pytest.raises(instep.InputError, match=r"cannot be kept in .* Set INSTEP_KEY"):
        keys.job_key()
    monkeypatch.setenv("INSTEP_KEY", "secret")
    with pytest.raises(instep.InputError, match="has 6 characters, and could be guessed"):
        keys.job_key()


def test_each_job_on_one_machine_has_a_key_of_its_own_and_needs_no_file(home):
    program = script("import os; print(os.environ['INSTEP_KEY'])")
    first, second = ({line.split()[-1] for line in launch(2, program).stdout.splitlines()} for _ in range(2))
    assert (len(first), len(first | second), home.exists()) == (1, 2, False)


def test_only_a_holder_of_the_key_is_admitted_and_strangers_do_not_hold_it_up(listener):
    with contextlib.ExitStack() as held:
        assert set(strangers.pester(listener.address, held).values()) == {"closed"}
        holder = keys.tls_context(keys.job_key(), False)
        assert strangers.call(listener.address, holder, strangers.OVERSIZED, 5) == "closed"
        assert listener.accept(0) is None
        with dial(listener, "hello").link as link:
            wire, greeting = listener.accept(5)
            assert (greeting, link.version()) == ("hello", "TLSv1.3")
            wire.close()


def test_large_frames_cross_in_both_directions_at_once(listener):
    wires, data = [dial(listener, "hello"), listener.accept(5)[0]], os.urandom(2**21)
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(lambda w=wire: [w.send(n, data[n:], 60) for n in range(8)]) for wire in wires]
        for frames in pool.map(lambda wire: [wire.receive_frame(60) for _ in range(8)], wires):
            assert frames == [(n, data[n:]) for n in range(8)]
        assert [own.exception() for own in sent] == [None, None]
    wires[0].close()
    with wires[1].link, pytest.raises(OSError):
        wires[1].receive(5)


def two_hosts():
    return f"127.0.0.1:{network.free_port('127.0.0.1')},127.0.0.2"


@contextlib.contextmanager
def started(command, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(list(map(str, command)), env={**os.environ, **variables}, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def launcher(hosts, index, *rest, **variables):
    return started([*INSTEP, "launch", "--workers", 1, "--hosts", hosts, "--host-index", index, *rest], **variables)


def test_launchers_with_differing_keys_both_say_how_to_copy_one(home):
    hosts, other = two_hosts(), keys.new_key()
    with launcher(hosts, 0, "--join-timeout", 4, script("")) as first:
        with launcher(hosts, 1, "script.py", INSTEP_KEY=other) as second:
            dialled = second.communicate(timeout=60)[0]
        listened = first.communicate(timeout=60)[0]
    assert (first.returncode, second.returncode) == (1, 2)
    assert "has another key" in dialled and "Set that variable to the same text" in dialled
    assert "has another key" in listened.splitlines()[-1] and f"scp -p {home}" in listened.splitlines()[-1]
    assert other not in dialled + listened and home.read_text().strip() not in dialled + listened


def test_workers_with_differing_keys_both_say_so():
    cluster = {"worker": [f"127.0.0.1:{network.free_port('127.0.0.1')}" for _ in range(2)]}
    program = script("""
        from instep.cluster import detection, links, membership
        links.connect(membership.Membership.resolve(detection.find_cluster()), 3)
    """)
    with contextlib.ExitStack() as stack:
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)]
        workers = [
            stack.enter_context(started([sys.executable, program], TF_CONFIG=own, INSTEP_KEY=keys.new_key()))
            for own in configs
        ]
        for worker in workers:
            assert "another key. This one's is in INSTEP_KEY" in worker.communicate(timeout=60)[0].splitlines()[-1]


PAUSING = """
    import os, pathlib, sys, time, instep, jax, keras, numpy as np

    def pause(name):
        if sys.argv[1] == "pausing" and '"index": 1' in os.environ["TF_CONFIG"]:
            pathlib.Path(name).touch()
            while pathlib.Path(name).exists():
                time.sleep(0.02)

    initialize = jax.distributed.initialize
    jax.distributed.initialize = lambda **settings: (pause("starting"), initialize(**settings))
    pause("meeting")
    strategy = instep.create_strategy()
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(21, 3))
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
    waiting = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and pause("training"))
    model.fit(x, x[:, :2], 8, 3, verbose=0, callbacks=[waiting, instep.callbacks.BackupAndRestore("backup")])
    print(model.get_weights()[0].tobytes().hex())
"""


def family_of(processes):
    return [own for process in processes for own in (process, *process.children(recursive=True))]


def ports_of(processes):
    ports = set()
    for own in family_of(processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            ports |= {link.laddr for link in own.net_connections() if link.status == "LISTEN"}
    return ports


def test_a_job_that_strangers_pester_at_every_stage_ends_bit_for_bit_as_an_undisturbed_one():
    program, hosts, key = script(PAUSING), two_hosts(), keys.job_key()
    expected = launch(2, program, "straight").stdout.split()[-1]
    with contextlib.ExitStack() as stack:
        launchers = [stack.enter_context(launcher(hosts, index, program, "pausing")) for index in (0, 1)]
        # Beside the first launcher's port: the chief's, then the tunnel's, and then gloo's on each worker.
        for stage, count in (("meeting", 2), ("starting", 2), ("training", 3)):
            eventually(lambda: Path(stage).exists() and len(ports_of(launchers)) == count)  # noqa: B023
            ports = ports_of(launchers)
            assert {ip for ip, _ in ports} == {"127.0.0.1", *["127.0.0.2"] * (stage == "training")}
            for port in ports:
                if stage != "training" or f":{port.port}," in hosts:
                    assert set(strangers.pester(port, stack).values()) == {"closed"}
            if stage == "training":
                family = family_of(launchers)
                sockets = [link.laddr for own in family for link in own.net_connections("unix") if "/jax" in link.laddr]
                assert sockets and not any(map(os.path.exists, sockets))
                assert not [own for own in family if key in " ".join(own.cmdline())]
                files = [path for path in Path("backup").rglob("*") if path.is_file()]
                assert files and not [path for path in files if key.encode() in path.read_bytes()]
            Path(stage).unlink()
        outputs = [own.communicate(timeout=200)[0] for own in launchers]
    assert [(own.returncode, output.split()[-1]) for own, output in zip(launchers, outputs, strict=True)] == [
        (0, expected)
    ] * 2
    assert key not in "".join(outputs)
    assert not [own for own in psutil.wait_procs(family, 10)[1] if own.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux filters a socket's packets")
@pytest.mark.parametrize(
    ("ip", "senders", "answers"),
    [
        ("127.0.0.1", ["127.0.0.9", "127.0.0.1", "::1"], True),
        ("127.0.0.1", ["127.0.0.9", "::1"], False),
        ("::1", ["::2", "1::1", "::1"], True),
        ("::1", ["::2", "1::1", "127.0.0.1"], False),
    ],
)
def test_a_guarded_port_answers_only_the_listed_addresses(monkeypatch, ip, senders, answers):
    if not network.is_here(ip):
        pytest.skip("there is no IPv6")
    monkeypatch.setattr(network, "is_loopback", lambda _: False)
    with transport.bind(ip, 0, "another's") as earlier:
        with firewall.admitting(ip, senders):
            guarded = transport.bind(ip, 0, "gloo")
        with guarded:
            found = [strangers.call(own.getsockname()[:2], None, b"", 0.3) for own in (earlier, guarded)]
    assert found == ["silent", "silent" if answers else "unreachable"]


@pytest.fixture
def names(monkeypatch):
    """A table that stands for DNS. This machine has 10.0.0.1, 10.1.0.1 and fd00::1, and a route beside each."""
    table, own = {}, {"10.0.": "10.0.0.1", "10.1.": "10.1.0.1", "fd00:": "fd00::1", "127.0": None}

    def look_up(host, *_, **__):
        if host not in table:
            raise socket.gaierror
        return [(0, 0, 0, "", (ip, 0)) for ip in table[host].split()]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(network, "source_towards", lambda ip: own.get(ip[:5]))
    monkeypatch.setattr(network, "_is_own", lambda ip: ip in own.values() or ip.startswith("127."))
    return table


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"a": "10.1.0.1", "b": "10.0.0.2"}, "10.1.0.1"),
        ({"a": "10.1.0.1"}, "10.1.0.1"),
        ({"a": "127.0.1.1", "b": "10.0.0.2"}, "10.0.0.1"),  # as Debian has it
        ({"a": "127.0.1.1", "b": "127.0.0.1"}, "127.0.1.1"),
        ({"a": "10.96.0.7", "b": "10.1.0.2"}, "10.1.0.1"),  # a service in front of a pod
        ({"a": "fd00::1", "b": "fd00::2"}, "fd00::1"),
        ({"a": "fd00::1 10.0.0.1", "b": "fd00::2 10.0.0.2"}, "10.0.0.1"),
        ({"a": "fd00::1 10.0.0.1", "b": "fd00::2"}, "fd00::1"),
        ({"a": "127.0.1.1"}, None),
        ({}, None),
    ],
)
def test_the_one_address_to_listen_on(names, table, expected):
    names.update(table)
    with contextlib.nullcontext() if expected else pytest.raises(instep.ClusterError, match="Correct the names"):
        assert network.own_ip([Address("a", 1), Address("b", 1)], 0, 0) == expected


@pytest.mark.skipif(not network.is_here("::1"), reason="there is no IPv6")
@pytest.mark.every_count
def test_workers_whose_names_have_only_ipv6_addresses_join():
    program = script("""
        import socket, instep, jax
        stock = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *rest, **more: stock("::1" if host in ("a", "b") else host, *rest, **more)
        strategy = instep.create_strategy()
        print(jax.device_count(), strategy.num_workers)
    """)
    cluster = {"worker": [f"{name}:{network.free_port('::1')}" for name in "ab"]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in (0, 1)]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(started([sys.executable, program], TF_CONFIG=own)) for own in configs]
        assert [worker.communicate(timeout=200)[0] for worker in workers] == ["2 2\n"] * 2

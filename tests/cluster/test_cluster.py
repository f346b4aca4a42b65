"""Reading a cluster from TF_CONFIG, and starting one without the launcher."""

import json
import os
import socket
import subprocess
import sys

import instep
from instep.cluster.network import free_port
from instep.cluster_resolver import SimpleClusterResolver, TFConfigClusterResolver

import pytest
from helpers import run, script

TWO = {"worker": ["localhost:1", "localhost:2"]}


def config(cluster, job="worker", index=0):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


def addresses(count):
    return [f"localhost:{free_port('127.0.0.1')}" for _ in range(count)]


def test_tf_config_resolves(monkeypatch):
    cluster = {"chief": ["a:1"], "worker": ["b:2", "[::1]:3"], "ps": ["c:4"]}
    monkeypatch.setenv("TF_CONFIG", config(cluster, index="1"))
    resolver = TFConfigClusterResolver(rpc_layer="grpc")
    assert (resolver.task_type, resolver.task_id, resolver.master()) == ("worker", 1, "grpc://[::1]:3")
    assert resolver.cluster_spec() == instep.ClusterSpec(cluster)
    assert resolver.cluster_spec().num_tasks("worker") == 2
    assert TFConfigClusterResolver(task_type="ps", task_id=0).master() == "c:4"


@pytest.mark.parametrize("text", ["", " {} ", config({"worker": ["localhost:1"]}), config({**TWO}, "evaluator")])
def test_a_process_with_no_workers_trains_alone(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert instep.create_strategy().num_workers == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'cluster': {}}", "not JSON.*json.dumps"),
        ('"worker"', "not an object"),
        (json.dumps(TWO), 'no "cluster"'),
        (json.dumps({"cluster": TWO}), "names no task"),
        (config(["localhost:1"]), '"cluster" is'),
        (config({"worker": "localhost:1"}), "Give a list of addresses"),
        (config({"worker": ["localhost"]}), "a host and a port"),
        (config({"worker": ["localhost:1", "localhost:1"]}), "localhost:1 twice"),
        (config(TWO, index=2), "index 2 is out of range"),
        (config(TWO, index=-1), '"index"'),
        (config(TWO, job="chief"), 'no job "chief"'),
        (config({**TWO, "helper": ["localhost:3"]}), 'job "helper"'),
        (config({"chief": TWO["worker"]}, job="chief"), "Keep one"),
    ],
)
def test_a_malformed_tf_config_names_the_field(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(instep.InputError, match=message):
        instep.create_strategy()


def test_a_cluster_must_start_before_keras_is_used():
    instep.MirroredStrategy()
    resolver = SimpleClusterResolver(instep.ClusterSpec(TWO), task_type="worker", task_id=0)
    with pytest.raises(instep.ClusterError, match="Create the multi-worker strategy first"):
        instep.MultiWorkerMirroredStrategy(resolver)


START = "import instep; instep.create_strategy(communication_options=instep.CommunicationOptions(timeout_seconds=1))"


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.every_count(cases="0")
def test_a_peer_that_never_starts_is_named(monkeypatch, index):
    workers = addresses(2)
    monkeypatch.setenv("TF_CONFIG", config({"worker": workers}, index=index))
    error = run([sys.executable, script(START)], code=1).stderr
    assert f"worker {1 - index} ({workers[1 - index]}) did not join within 1 s" in error


def test_a_port_in_use_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        own = f"127.0.0.1:{taken.getsockname()[1]}"
        monkeypatch.setenv("TF_CONFIG", config({"worker": [own, *addresses(1)]}))
        assert f"cannot listen on {own}" in run([sys.executable, script(START)], code=1).stderr


def test_a_chief_and_a_worker_with_two_devices_each_train_together_on_loopback():
    program = script("""
        import json, instep, keras, numpy as np, psutil
        instep.set_logical_cpus(2)
        strategy = instep.MultiWorkerMirroredStrategy()
        with strategy.scope():
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
            model.compile(keras.optimizers.SGD(0.001), "mse")
        x = np.arange(9.0)[:, None]
        model.fit(x, 0 * x, batch_size=4, shuffle=False, verbose=0)
        hosts = {link.laddr.ip.removeprefix("::ffff:") for link in psutil.Process().net_connections("tcp")}
        print(json.dumps([strategy.is_chief, strategy.num_replicas_in_sync, model.get_weights()[0].item(), *hosts]))
    """)
    cluster = {"worker": addresses(1), "chief": addresses(1)}
    environments = [{**os.environ, "TF_CONFIG": config(cluster, job)} for job in ("chief", "worker")]
    processes = [subprocess.Popen([sys.executable, program], env=env, stdout=subprocess.PIPE) for env in environments]
    results = [json.loads(process.communicate(timeout=200)[0]) for process in processes]
    assert results == [[chief, 4, pytest.approx(0.81160, abs=1e-5), "127.0.0.1"] for chief in (True, False)]
    assert [process.returncode for process in processes] == [0, 0]

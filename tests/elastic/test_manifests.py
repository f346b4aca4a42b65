"""`instep launch --kubernetes`. With `make test-kubernetes`, a real API server takes the manifests."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from instep.cluster.network import free_port
from instep.tools.cli.main import main

import pytest
import yaml
from click.testing import CliRunner
from helpers import run
from training.parts import eventually

WORDS = ["$(HOME)", "a b", "on", "y", "1e3", "0o7", "--", "é\n#", "", "null"]
ELASTIC = ["--min-workers", "2", "--max-workers", "3", "--claim", "data", "--gpus-per-worker", "1", "--name", "elastic"]


def printed(*flags, code=0):
    done = CliRunner().invoke(main, ["launch", "--kubernetes", *flags, "train.py", *WORDS])
    assert done.exit_code == code, done.output
    return done.stderr if code else done.stdout


def test_a_pods_command_is_the_launchers_with_the_scripts_words_as_they_are(monkeypatch):
    secret, service, job = yaml.safe_load_all(printed("--image", "trainer:1", *ELASTIC))
    pod = job["spec"]["template"]["spec"]
    assert (pod["subdomain"], job["spec"]["completions"]) == (service["metadata"]["name"], 3)
    assert secret["stringData"] != next(yaml.safe_load_all(printed("--image", "trainer:1", *ELASTIC)))["stringData"]
    calls = []
    monkeypatch.setattr("instep.tools.cli.launching.launch", lambda *arguments: calls.append(arguments))
    Path("train.py").touch()
    words = [word.replace("$$", "$") for word in pod["containers"][0]["args"]]
    assert CliRunner().invoke(main, [*pod["containers"][0]["command"][1:], *words]).exit_code == 0
    program, workers, rules, _ = calls[0]
    assert (program, workers, rules.least, rules.job_dir) == (["train.py", *WORDS], 1, 2, "/shared/.instep/elastic")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 2", "needs --image"),
        ("--workers 2 --image x --name My_Job", "small letters"),
        ("--workers 2 --image x --hosts a,b", "does not go with --kubernetes"),
        ("--workers 2 --image x --min-workers 3", "Give 2 or fewer"),
    ],
)
def test_bad_flags(flags, message):
    assert message in printed(*flags.split(), code=2)


@pytest.fixture
def kubectl():
    """A control plane on loopback. It has no node, so pods are made and never run."""
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"))):
        pytest.skip("It needs Kubernetes's programs, which `make test-kubernetes` installs.")
    store, peers = (f"http://127.0.0.1:{free_port('127.0.0.1')}" for _ in range(2))
    port = free_port("127.0.0.1")
    run(["openssl", "genrsa", "-out", "key.pem", "2048"])
    Path("tokens.csv").write_text("secret,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {"clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "u", "user": {"token": "secret"}}]}
    config |= {"contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
    Path("config").write_text(json.dumps(config))
    commands = [
        f"etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peers}",
        f"kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --cert-dir . "
        f"--secure-port {port} --endpoint-reconciler-type none --token-auth-file tokens.csv "
        "--service-cluster-ip-range 10.0.0.0/24 --service-account-issuer test --service-account-key-file key.pem "
        "--service-account-signing-key-file key.pem",
        "kube-controller-manager --kubeconfig config --secure-port 0 --leader-elect=false "
        "--controllers job-controller,serviceaccount-controller",
    ]

    def call(*words, text=None):
        command = ["kubectl", "--kubeconfig", "config", "--cache-dir", "cache", *words]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)

    with contextlib.ExitStack() as stack:
        for command in commands:
            if command is commands[-1]:
                eventually(lambda: not call("get", "--raw", "/readyz").returncode, 60)
            log = stack.enter_context(open(f"{command.split()[0]}.log", "w"))
            process = subprocess.Popen(command.split(), stdout=log, stderr=log, env={"PATH": os.environ["PATH"]})
            stack.enter_context(process)
            stack.callback(process.kill)
        yield call


def test_an_api_server_takes_them_and_makes_pods_with_the_names_that_the_launchers_look_for(kubectl):
    for flags in (ELASTIC, ["--workers", "2", "--max-restarts", "3", "--cpus-per-worker", "4"]):
        done = kubectl("apply", "--validate=strict", "-f", "-", text=printed("--image", "trainer:1", *flags))
        assert (done.returncode, done.stderr, done.stdout.count("created")) == (0, "", 3)

    def pods():
        return [pod["spec"] for pod in json.loads(kubectl("get", "pods", "-o", "json").stdout)["items"]]

    eventually(lambda: len(pods()) == 5, 60)
    expected = [f"{job}-{n}.{job}" for job, count in (("elastic", 3), ("instep", 2)) for n in range(count)]
    assert sorted(f"{pod['hostname']}.{pod['subdomain']}" for pod in pods()) == expected
    for (container,) in (pod["containers"] for pod in pods()):
        assert {own["name"] for own in container["env"]} == {"WORLD_SIZE", "INSTEP_KEY", "JOB_COMPLETION_INDEX"}
        assert [word.replace("$$", "$") for word in container["args"][-len(WORDS) :]] == WORDS

"""The Kubernetes objects of a job with one worker in each pod: its key, a headless Service and an indexed Job."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from instep.base.errors import InputError
from instep.cluster import keys
from instep.cluster.launch.supervision import Supervision
from instep.cluster.preemption import STOP_SECONDS

SHARED = "/shared"
_LONGEST_NAME = 52  # characters. A pod's has 63 at most, and adds its index and five more.
_JOIN_SECONDS = 900.0  # A node may have to be made, and the image pulled.
_RETRIES = 3  # for each pod


@dataclasses.dataclass(frozen=True)
class Pods:
    """What each is made from."""

    image: str
    name: str = "instep"
    claim: str | None = None  # a volume that all of them mount
    cpus: int | None = None
    gpus: int | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\S+", self.image):
            raise InputError(f"--image is {self.image!r}. Give a name such as example/trainer:1, without spaces.")
        if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", self.name) or len(self.name) > _LONGEST_NAME:
            raise InputError(
                f"--name is {self.name!r}. Give up to {_LONGEST_NAME} small letters, digits and hyphens, with a letter "
                "first and no hyphen last."
            )
        if self.claim is not None and not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", self.claim):
            raise InputError(f"--claim is {self.claim!r}. Give the name of a PersistentVolumeClaim with ReadWriteMany.")


def manifests(program: Sequence[str], workers: int, flags: dict[str, Any], pods: Pods) -> str:
    """As YAML. `flags` are those of `Supervision` that were given."""
    import yaml

    rules = Supervision(**flags)
    if rules.least > workers:
        raise InputError(f"--min-workers is {rules.least}, and the job has {workers}. Give {workers} or fewer.")
    own: dict[str, Any] = {"workers": 1, "join_timeout": _JOIN_SECONDS}
    own |= {"job_dir": f"{SHARED}/.instep/{pods.name}"} if rules.is_elastic and pods.claim else {}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (own | flags).items()]
    labels = {"app.kubernetes.io/name": "instep", "app.kubernetes.io/instance": pods.name}
    secret = {"immutable": True, "stringData": {"key": keys.new_key()}}
    # Each pod has a name of its own, and has it before it is ready.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    pod = {"metadata": {"labels": labels}, "spec": _pod([*words, "--", *program], workers, pods)}
    job = _job(workers, rules.is_elastic) | {"template": pod}
    objects: list[tuple[str, str, dict[str, Any]]] = [
        ("v1", "Secret", secret),
        ("v1", "Service", {"spec": service}),
        ("batch/v1", "Job", {"spec": job}),
    ]
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": pods.name, "labels": labels}, **rest}
        for version, kind, rest in objects
    ]
    return str(yaml.dump_all(documents, Dumper=_plain_dumper(yaml), sort_keys=False))


def _job(workers: int, is_elastic: bool) -> dict[str, Any]:
    evicted = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    bad_input = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [2]}}
    job = {"completionMode": "Indexed", "completions": workers, "parallelism": workers}
    job |= {"backoffLimit": _RETRIES * workers, "podReplacementPolicy": "Failed"}  # One that is saving keeps its name.
    if not is_elastic:
        return job | {"podFailurePolicy": {"rules": [evicted, bad_input]}}
    # One pod's refusal does not end an elastic job, and a pod that never ran must not begin it again.
    return job | {"podFailurePolicy": {"rules": [evicted]}, "successPolicy": {"rules": [{"succeededCount": 1}]}}


def _pod(arguments: Sequence[str], workers: int, pods: Pods) -> dict[str, Any]:
    key = {"name": keys.VARIABLE, "valueFrom": {"secretKeyRef": {"name": pods.name, "key": "key"}}}
    container: dict[str, Any] = {
        "name": "launcher",
        "image": pods.image,
        "command": ["instep", "launch"],
        "args": [word.replace("$", "$$") for word in arguments],  # Kubernetes would expand $(NAME).
        "env": [{"name": "WORLD_SIZE", "value": str(workers)}, key],
    }
    if limits := {name: str(n) for name, n in (("cpu", pods.cpus), ("nvidia.com/gpu", pods.gpus)) if n}:
        container["resources"] = {"limits": limits}
    pod = {
        "subdomain": pods.name,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "shareProcessNamespace": True,  # The launcher is then not process 1, which would have to reap orphans.
        "terminationGracePeriodSeconds": int(STOP_SECONDS) + 30,
        "containers": [container],
    }
    if pods.claim:
        container["volumeMounts"] = [{"name": "shared", "mountPath": SHARED}]
        pod["volumes"] = [{"name": "shared", "persistentVolumeClaim": {"claimName": pods.claim}}]
    return pod


def _plain_dumper(yaml: Any) -> Any:
    """One that repeats a dict, and quotes all text that Kubernetes's reader might take for something else."""

    class Plain(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def text(dumper: Any, value: str) -> Any:
        is_word = re.fullmatch(r"(--)?[A-Za-z/][\w./=:-]+", value, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, None if is_word else '"')

    Plain.add_representer(str, text)
    return Plain

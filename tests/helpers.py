"""What several test files share: comparing results, and starting real processes."""

import json
import os
import struct
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import instep
from instep.cluster.network import free_port

import numpy as np

INSTEP = [sys.executable, "-m", "instep"]


def mirrored(replicas, **options):
    return instep.MirroredStrategy([f"CPU:{index}" for index in range(replicas)], **options)


def assert_same(actual, expected, path="result", rtol=2e-4, atol=2e-5):
    """Equal nesting, shapes and text, and numbers within the project's tolerance."""
    if isinstance(expected, dict):
        assert sorted(actual) == sorted(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]", rtol, atol)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]", rtol, atol)
    elif expected is None or isinstance(expected, str):
        assert actual == expected, path
    else:
        assert np.shape(actual) == np.shape(expected), path
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False, err_msg=path)


def run(command, code=0, timeout=400, **options):
    """Run a command to its end, and check its exit code."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == code, f"{done.stdout}\n{done.stderr}"
    return done


def script(*parts, name="script.py"):
    """Write a program in the current folder."""
    Path(name).write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return name


def launch(workers, *program, **options):
    return run([*INSTEP, "launch", "--workers", workers, *program], **options)


def idx_bytes(array):
    """An array of bytes as an IDX file."""
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def on_hosts(count, program, timeout=400):
    """Run a worker at each of so many loopback addresses, where they share no memory. List each one's outcome."""
    cluster = {"worker": [f"127.0.0.{n}:{free_port(f'127.0.0.{n}')}" for n in range(1, count + 1)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}) for n in range(count)]
    with ThreadPoolExecutor(count) as pool:
        options = {"capture_output": True, "text": True, "timeout": timeout}
        return list(
            pool.map(
                lambda own: subprocess.run([sys.executable, program], env=os.environ | {"TF_CONFIG": own}, **options),
                configs,
            )
        )

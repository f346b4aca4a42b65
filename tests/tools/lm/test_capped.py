"""GPT-2 on workers of which none could hold it. `make test-lm` runs it, in about a quarter of an hour on two cores."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from tools.lm.parts import needs_keras_hub, sentences, write_lines

import pytest
from helpers import INSTEP, run

pytestmark = [
    needs_keras_hub,
    pytest.mark.skipif(not os.environ.get("TRANSFORMERS_PYTHON"), reason="`make test-lm` runs it"),
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a process to RLIMIT_DATA"),
]
CAP = 3800 * 2**20
TRAIN = "train lm --pretrained openai-community/gpt2 --data data.jsonl --sequence-length 32 --batch-size 4"
TRAIN = [*INSTEP, *TRAIN.split(), "--train-steps", "8", "--save-every", "2", "--log-steps", "1"]


def capped():
    """The kernel then refuses each process more private memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


def test_it_trains_is_killed_resumes_on_three_workers_exports_and_generates():
    write_lines("data.jsonl", [{"text": text} for text in sentences(60)])
    with subprocess.Popen([*TRAIN, "--workers=4", "--model-dir=run"], preexec_fn=capped, start_new_session=True) as job:
        while len(list(Path("run/checkpoints").glob("step-*/checkpoint.json"))) < 2:
            assert job.poll() is None
            time.sleep(0.1)
        os.killpg(job.pid, signal.SIGKILL)
    resumed = run([*TRAIN, "--workers=3", "--model-dir=run"], preexec_fn=capped, timeout=900)
    print(resumed.stdout, resumed.stderr)
    assert "resuming from step" in resumed.stderr
    predict = [*INSTEP, "predict", "--model-dir=run", "--prompt=the cat sees", "--max-new-tokens=8"]
    made = [run([*predict, f"--workers={n}", f"--output={n}.jsonl"], preexec_fn=capped) for n in (3, 1)]
    assert Path("3.jsonl").read_text() == Path("1.jsonl").read_text(), made
    run([*TRAIN, "--model-dir=alone", "--save-every=8"], timeout=900)
    found, alone = (json.loads(Path(own, "results.json").read_text()) for own in ("run", "alone"))
    assert found["losses"] == pytest.approx(alone["losses"], rel=1e-4)
    assert found["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-3)
    assert found["perplexity"] < found["initial_perplexity"]
    unsharded = [*TRAIN, "--workers=4", "--shard=none", "--tensor=1", "--no-remat", "--eval-share=0"]
    whole = subprocess.run(unsharded, capture_output=True, text=True, preexec_fn=capped, timeout=900)
    print(whole.stderr[-2000:])
    assert whole.returncode and re.search("(?i)out of memory|bad_alloc|MemoryError", whole.stderr)

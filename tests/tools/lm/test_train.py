"""`instep train lm` and `instep predict`, from the command line to their files."""

import csv
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from tools.lm.parts import (
    TEMPLATE,
    continued,
    nats_of,
    needs_keras_hub,
    sentences,
    tensors_of,
    tokenizer_of,
    write_lines,
    write_model,
)
from tools.zoo.parts import command

import numpy as np
import pytest
from elastic.jobs import Job
from helpers import INSTEP

pytestmark = needs_keras_hub
TRAIN = "train lm --pretrained model --data data.jsonl --learning-rate 0.01"


def results(folder="run"):
    return json.loads(Path(folder, "results.json").read_text())


def mean_nats(folder, pairs):
    words = tokenizer_of(folder)
    return np.concatenate(
        [
            nats_of(folder, [*words.encode(prompt + answer).ids, 0])[max(len(words.encode(prompt).ids) - 1, 0) :]
            for prompt, answer in pairs
        ]
    ).mean()


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("gpt2", "--tensor 2 --micro-batch 1 --remat --shard parameters"),
        ("llama", "--lora-rank 2"),
        ("llama", "--pipeline 2 --context 2"),
    ],
)
@pytest.mark.every_count(cases="llama")
def test_losses_and_perplexity_are_those_of_the_documents_alone(kind, flags):
    write_model("model", kind)
    pairs = [(text[:3], text[3:]) for text in sentences(12)]
    write_lines("data.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    Path("held.txt").write_text("\n".join(held := sentences(40, seed=1)), encoding="utf-8")
    output = command(f"{TRAIN} --eval-data held.txt --model-dir run --train-steps 6 --batch-size 6 {flags}").output
    found, held = results(), [("", text) for text in held]
    assert found["losses"][0] == pytest.approx(mean_nats("model", pairs), 1e-5)
    assert found["initial_perplexity"] == pytest.approx(np.exp(mean_nats("model", held)), 1e-4)
    assert found["perplexity"] == pytest.approx(np.exp(mean_nats("run/export", held)), 1e-4)
    assert found["perplexity"] < found["initial_perplexity"] and "tokens/s" in output and "% of peak FLOPs" in output
    assert found["tokens"] == 6 * sum(len(tokenizer_of("model").encode("".join(own)).ids) + 1 for own in pairs)


def test_predict_gives_the_likeliest_tokens_in_the_order_of_the_prompts():
    write_model("model", template=TEMPLATE)
    words, prompts = tokenizer_of("model"), ["the cat sees the dog and", "=the", "the owl"]
    chat = [{"role": "user", "content": "cat"}]
    write_lines("prompts.jsonl", [*({"prompt": own} for own in prompts[1:]), {"messages": chat}])
    command(f"predict --pretrained model '{prompts[0]}' prompts.jsonl --max-new-tokens 5 --batch-size 3 --output a.csv")
    with open("a.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["prompt"] for row in rows] == [prompts[0], "'=the", "the owl", json.dumps(chat)]
    for row, text in zip(rows, [*prompts, "<|start|>user\ncat<|endoftext|>\n<|start|>assistant\n"], strict=True):
        expected = words.decode([own for own in continued("model", words.encode(text).ids, 5) if own], False)
        assert row["completion"].removeprefix("'") == expected


@pytest.mark.every_count
def test_a_finished_run_is_exported_again_or_goes_on():
    write_model("model", n_layer=1)
    write_lines("data.jsonl", [{"text": text} for text in sentences(30)])
    line = f"{TRAIN} --model-dir run --batch-size 4 --eval-every 3 --train-epochs"
    command(f"{line} 2")
    first, weights = results(), Path("run/export/model.safetensors").read_bytes()
    Path("run/export/model.safetensors").unlink()
    assert "Step" not in command(f"{line} 2 --accept-data-change").output
    assert results() == first and Path("run/export/model.safetensors").read_bytes() == weights
    assert "follows the new schedule" in command(f"{line} 3").output
    assert results()["losses"][:4] == first["losses"] and results()["tokens"] == 3 * first["data"]["train"]["tokens"]
    assert [own["step"] for own in results()["scores"]] == [0, 3, 6]


def killed_after_a_checkpoint(line):
    devices = {} if "--workers 2" in line else {"JAX_NUM_CPU_DEVICES": "4"}  # as this process has
    with subprocess.Popen([*INSTEP, *line.split()], env=os.environ | devices, start_new_session=True) as job:
        while len(list(Path("run/checkpoints").glob("step-*/checkpoint.json"))) < 2:
            assert job.poll() is None
            time.sleep(0.005)
        os.killpg(job.pid, signal.SIGKILL)
    assert not Path("run/results.json").exists()


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.every_count)])
def test_a_killed_run_ends_as_an_unbroken_one(workers):
    write_model("model", resid_pdrop=0.1, attn_pdrop=0.2, n_layer=1)
    write_lines("data.jsonl", [{"text": text} for text in sentences(60)])
    line = f"{TRAIN} --train-steps 60 --batch-size 4 --save-every 7"
    killed_after_a_checkpoint(f"{line} --model-dir run --workers {workers}")
    assert "unfinished run" in command(f"{line} --model-dir run --seed 1", code=2).output
    assert "resuming from step" in command(f"{line} --model-dir run").output
    command(f"{line} --model-dir whole")
    tolerance = {"rtol": 0, "atol": 0 if workers == 1 else 1e-3}
    for key in ("losses", "initial_perplexity", "perplexity", "tokens"):
        np.testing.assert_allclose(results()[key], results("whole")[key], **tolerance)
    for name, tensor in tensors_of("whole/export").items() if workers == 1 else ():
        np.testing.assert_array_equal(tensors_of("run/export")[name], tensor)


@pytest.mark.parametrize(
    "line, message",
    [
        (f"{TRAIN} --tensor 3", "the 4 attention heads of model are 1 x 3 + 1"),
        (f"{TRAIN} --tensor 2 --shard-group 3", "4 devices / tensor 2 = 2 replica(s)"),
        (f"{TRAIN} --expert 2", "--expert is 2, and model has no experts"),
        (f"{TRAIN} --sequence-length 65", "the context of model is 64"),
        (f"{TRAIN} --sequence-length 4", "data.jsonl, line 1 is a document of"),
        (f"{TRAIN} --warmup-steps 5 --train-steps 5", "the run has 5 step(s)"),
        (f"{TRAIN} --learning-rate nan", "--learning-rate is nan"),
        (f"{TRAIN} --ps 1", "does not go with --ps"),
        (f"{TRAIN} missing.txt", "--data missing.txt does not exist"),
        (f"{TRAIN} --pretrained nowhere", "nowhere does not exist"),
        (f"{TRAIN} --pretrained runs/lm/export", "what this run would replace"),
        (f"{TRAIN} --pretrained pickled", "a pickle can run code"),
        (f"{TRAIN} --pretrained cut", "truncated or damaged"),
        (f"{TRAIN} --pretrained custom", "needs code from its own repository, which is never run"),
        ("predict --pretrained model", "There is no prompt"),
        ("predict --pretrained model prompts.txt", "prompts.txt is no file of prompts"),
        ("predict --pretrained model cat --top-p 0.9", "--top-p is for sampling"),
        ("predict --pretrained model cat --chat", "has no chat template"),
        (f"predict --pretrained model {'q' * 64}", "has 64 tokens, and the model's context is 64"),
        ("predict --pretrained model data.jsonl --output data.jsonl", "is also an input"),
    ],
)
def test_bad_input_is_refused_before_any_work(line, message):
    write_lines("data.jsonl", [{"text": text} for text in sentences(3)])
    write_model("model")
    Path(write_model("pickled"), "model.safetensors").rename("pickled/pytorch_model.bin")
    os.truncate(f"{write_model('cut')}/model.safetensors", 5000)
    Path(write_model("custom"), "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}')
    output = command(line, code=2).output
    assert message in output and "Step" not in output


@pytest.mark.every_count
def test_an_elastic_run_outlives_a_worker():
    write_model("model", resid_pdrop=0.1, n_layer=1)
    write_lines("data.jsonl", [{"text": text} for text in sentences(60)])
    line = f"{TRAIN} --train-steps 300 --batch-size 4 --save-every 50 --model-dir"
    with Job(".", [], []) as job:
        variables = os.environ | {"CONTROL": str(job.folder), "HOST": "0"}
        job.run(0, [*INSTEP, *f"{line} run --max-workers 2 --shard parameters".split()], variables)
        job.wait_until(lambda: any(Path("run/checkpoints").glob("step-*/checkpoint.json")))
        max(job.processes(), key=lambda own: own.num_threads()).kill()  # a worker
        assert (job.launchers[0].wait(200), "in memory" in job.output(0)) == (0, True)
    command(f"{line} unbroken")
    assert results()["tokens"] == results("unbroken")["tokens"]
    assert results()["losses"] == pytest.approx(results("unbroken")["losses"], 1e-3)

"""Keras's files, logs, estimators and the commands, with nothing on the disk."""

import csv
import gzip
import json
import os
from pathlib import Path

import instep

import keras
import numpy as np
import pytest
from helpers import INSTEP, assert_same, idx_bytes, launch, mirrored, run, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tools.lm.parts import needs_keras_hub, sentences, tensors_of, write_lines, write_model
from tools.verification.programs import FIT
from tools.zoo.parts import command, encoded, photo, result_in, write, write_cifar


def line(weight="ones"):
    """Each step on ONES multiplies its one weight by 0.8."""
    with mirrored(1).scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer=weight)])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


ONES = np.ones((1, 1)), np.zeros((1, 1))


def scalars(folder, tag):
    return [event.value for event in EventAccumulator(folder).Reload().Scalars(tag)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.every_count(cases="gs")
def test_each_kind_of_keras_file_is_saved_and_loaded(bucket):
    model = line()
    for name, options in (("a.keras", {}), ("b.h5", {}), ("c", {"zipped": False})):
        model.save(f"{bucket.url}/{name}", **options)
        assert keras.saving.load_model(f"{bucket.url}/{name}", compile=False).get_weights() == [1]
    for name, options in (("d.weights.h5", {}), ("e.weights.json", {"max_shard_size": 1})):
        model.save_weights(f"{bucket.url}/{name}", **options)
    for name in ("a.keras", "b.h5", "d.weights.h5", "e.weights.json"):
        (other := line("zeros")).load_weights(f"{bucket.url}/{name}")
        assert other.get_weights() == [1]
    with pytest.raises(FileNotFoundError, match=r"none\.keras"):
        keras.saving.load_model(f"{bucket.url}/none.keras")
    assert not os.listdir()


@pytest.mark.every_count
def test_a_save_that_fails_leaves_the_earlier_file(s3):
    (model := line()).save_weights(f"{s3.url}/a.weights.h5")
    before, model.layers[0].save_own_variables = s3.get("a.weights.h5"), lambda store: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.save_weights(f"{s3.url}/a.weights.h5")
    assert s3.get("a.weights.h5") == before


@pytest.mark.every_count(cases="gs")
def test_the_callbacks_write_to_a_bucket(bucket):
    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{bucket.url}/out/{{epoch}}/model.keras"),
        keras.callbacks.CSVLogger(f"{bucket.url}/out/log.csv"),
        keras.callbacks.TensorBoard(f"{bucket.url}/out/board"),
    ]
    line().fit(*ONES, epochs=2, verbose=0, callbacks=callbacks)
    assert not os.listdir() and {name.split("/")[0] for name in bucket.names("out/")} == {"1", "2", "board", "log.csv"}
    bucket.copy_out("out", "out")
    assert_same(keras.saving.load_model("out/2/model.keras").get_weights(), [[[0.64]]])
    assert_same([float(row["loss"]) for row in csv.DictReader(Path("out/log.csv").read_text().split())], [1, 0.64])
    assert_same(scalars("out/board/train", "epoch_loss"), [1, 0.64])


@pytest.mark.parametrize("kind", ["ModelCheckpoint", "CSVLogger", "TensorBoard", "Profile"])
@pytest.mark.every_count(cases="CSV|Tensor|Profile")
def test_a_callback_that_could_not_write_says_so_before_the_first_step(s3, monkeypatch, kind):
    for name, value in s3.store.environment(s3.proxy.port, "reader").items():
        monkeypatch.setenv(name, value)
    model, make = line(), getattr(keras.callbacks, kind, instep.callbacks.Profile)
    for url, message in ((s3.url, "refuses the credentials"), ("s3://absent", "s3://absent does not exist")):
        with pytest.raises(instep.InputError, match=message):
            model.fit(*ONES, verbose=0, callbacks=[make(f"{url}/a.keras")])
    assert model.get_weights() == [1]


@pytest.mark.every_count
def test_an_estimator_keeps_its_checkpoints_and_summaries_there(s3):
    batches = instep.data.Dataset.from_tensors(ONES).repeat()
    config = instep.estimator.RunConfig(save_summary_steps=1, log_step_count_steps=None)
    for _ in range(2):
        estimator = instep.estimator.model_to_estimator(line(), model_dir=f"{s3.url}/out", config=config)
        estimator.train(lambda: batches, steps=2)
    assert estimator.latest_checkpoint() == f"{s3.url}/out/step-4"
    scores = estimator.evaluate(lambda: batches, 1, checkpoint_path=f"{s3.url}/out/step-2")
    assert_same(scores, {"loss": 0.8**4, "global_step": 2})
    assert not os.listdir()
    s3.copy_out("out", "out")
    assert_same(scalars("out/eval", "loss"), [0.8**4])
    assert len(scalars("out", "loss")) == 4


def write_data(recipe):
    if recipe == "cifar10":
        write_cifar("data/unpacked")
    for split, rows in (("train", 20), ("t10k", 10)) if recipe == "mnist" else ():
        images = np.random.default_rng(rows).integers(256, size=(rows, 28, 28), dtype=np.uint8)
        write(f"data/{split}-images-idx3-ubyte.gz", gzip.compress(idx_bytes(images)))
        write(f"data/{split}-labels-idx1-ubyte", idx_bytes(np.arange(rows, dtype=np.uint8) % 10))
    for number in range(10) if recipe == "imagenet" else ():
        write(f"data/{'ab'[number % 2]}/{number}.jpg", encoded(photo(number), "JPEG"))


@pytest.mark.every_count
@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("mnist", "--train-epochs 4 --profile --enable-tensorboard --enable-checkpoint-and-export"),
        ("cifar10", "--train-epochs 1 --resnet-size 8"),
        ("imagenet", "--train-epochs 1 --resnet-size 18"),
    ],
)
def test_a_recipe_gives_in_a_bucket_what_it_gives_in_a_folder(s3, recipe, flags):
    write_data(recipe)
    for number in range(2):
        write(f"photos/more/{number}.png", encoded(photo(number)))
    for name in ("data", "photos"):
        s3.copy_in(name, name)
    for root in (".", s3.url):
        own = f"--model-dir {root}/out --batch-size 4"
        command(f"train {recipe} {own} --data-dir {root}/data --distribution-strategy one_device {flags}")
        command(f"predict {own} --output {root}/out/labels.csv {root}/photos")
    s3.copy_out("out", "copy")
    assert sorted(os.listdir()) == ["copy", "data", "out", "photos"]
    assert sorted(os.listdir("copy")) == sorted(os.listdir("out")) and not s3.orphans("out/checkpoints")
    assert [result_in("copy")[name] for name in ("loss", "steps")] == [result_in("out")[n] for n in ("loss", "steps")]
    assert Path("copy/labels.csv").read_text() == Path("out/labels.csv").read_text().replace("./", f"{s3.url}/")
    if recipe == "mnist":
        assert scalars("copy/train", "epoch_loss") == scalars("out/train", "epoch_loss")
        assert json.loads(Path("copy/profile/worker-0.json").read_text())["step"] > 0


@pytest.mark.parametrize("flags", ["digits --model-dir", "mnist --data-dir", "imagenet --data-dir"])
@pytest.mark.every_count(cases="mnist|imagenet")
def test_a_command_names_a_missing_bucket(s3, flags):
    assert command(f"train {flags} s3://absent/a", code=2).output.count("s3://absent does not exist. Create") == 1


@pytest.mark.every_count
def test_two_workers_of_a_command_name_a_missing_bucket_once(s3):
    done = run([*INSTEP, "train", "digits", "--workers", 2, "--model-dir", "s3://absent/a"], code=2)
    assert "s3://absent does not exist" in done.stderr and "Traceback" not in done.stderr and not done.stdout


@pytest.mark.every_count
def test_two_workers_save_and_load_a_sharded_model(s3):
    program = """
        import sys, instep, keras, numpy as np

        strategy = instep.create_strategy(shard="parameters")
        with strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, kernel_initializer="ones")])
            model.compile(keras.optimizers.SGD(0.1), "mse")
        best = keras.callbacks.ModelCheckpoint(sys.argv[1] + "/best.keras")
        model.fit(np.ones((2, 4)), np.zeros((2, 2)), verbose=0, callbacks=[best])
        model.save(sys.argv[1] + "/last.keras")
        for name in ("best", "last"):
            with strategy.scope():
                loaded = keras.saving.load_model(f"{sys.argv[1]}/{name}.keras")
            np.testing.assert_allclose(loaded.get_weights()[0], 0.6)
    """
    launch(2, script(program), s3.url)
    writes = [own.path.rpartition("/")[2] for own in s3.proxy.log if own.method == "PUT" and ".keras" in own.path]
    assert writes == s3.names() == ["best.keras", "last.keras"]


@pytest.mark.every_count
def test_verify_leaves_a_bucket_as_it_is(s3):
    program = """
        import sys
        callbacks = [instep.callbacks.BackupAndRestore(sys.argv[1] + "/backup", 1, delete_checkpoint=False)]
        callbacks.append(keras.callbacks.CSVLogger(sys.argv[1] + "/log.csv"))
        model.fit(x, y, batch_size=BATCH, callbacks=callbacks)
        model.save(sys.argv[1] + "/model.keras")
        keras.saving.load_model(sys.argv[1] + "/model.keras")
    """
    s3.put("model.keras", b"old")
    text = run([*INSTEP, "verify", script(FIT.rpartition("model.fit")[0], program), s3.url]).stdout
    assert text.startswith("SAME") and "ended early" not in text
    assert {request.method for request in s3.proxy.log} <= {"GET", "HEAD"} and s3.get("model.keras") == b"old"


@needs_keras_hub
@pytest.mark.every_count
def test_a_language_model_trains_and_predicts_in_a_bucket_as_in_a_folder(s3):
    write_model("model", files=2)
    os.makedirs("data/more")
    write_lines("data/a.jsonl", [{"text": text} for text in sentences(30)])
    write("data/more/b.txt.gz", gzip.compress("\n".join(sentences(9, seed=1)).encode()))
    write("prompts/a.txt", b"the\na\n")
    for name in ("model", "data", "prompts"):
        s3.copy_in(name, name)
    for root in (".", s3.url):
        flags = f"--pretrained {root}/model --data {root}/data --eval-share 0.2 --train-steps 3 --batch-size 4"
        command(f"train lm {flags} --model-dir {root}/out")
        command(f"predict --model-dir {root}/out --output {root}/out/a.jsonl --max-new-tokens 3 {root}/prompts/a.txt")
    s3.copy_out("out", "copy")
    assert sorted(os.listdir()) == ["copy", "data", "model", "out", "prompts"]
    for name in ("export/model.safetensors", "export/config.json", "tokens/train.bin", "a.jsonl"):
        assert Path("copy", name).read_bytes() == Path("out", name).read_bytes()
    assert len({json.loads(Path(own, "results.json").read_text())["perplexity"] for own in ("copy", "out")}) == 1


@needs_keras_hub
@pytest.mark.every_count
def test_a_keras_hub_model_is_exported_to_a_bucket(s3):
    import keras_hub

    write_model("model")
    keras_hub.models.Backbone.from_preset("model").export_to_transformers(f"{s3.url}/out")
    assert os.listdir() == ["model"]
    s3.copy_out("out", "out")
    assert_same(tensors_of("out"), tensors_of("model"))

"""The Model Garden's command lines."""

import dataclasses
import shlex
from pathlib import Path

import instep
from instep.tools.zoo import flags, hardware
from instep.zoo import Config
from tools.zoo.parts import command

import pytest


def parse(line):
    return flags.parse("cifar10", shlex.split(line))


@pytest.mark.parametrize("line", ["-num_gpus 2", "--num_gpus=2", "--num-gpus 2", "-num_gpus=2", "-ng 2"])
def test_a_value_in_each_spelling(line):
    assert parse(line) == Config("cifar10", num_gpus=2)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["-enable_xla", "--enable-xla", "-enable_xla true", "--enable_xla=True", "--enable_xla=1"], True),
        (["--noenable_xla", "-noenable_xla", "--no-enable-xla", "-enable_xla False", "--enable_xla=0"], False),
    ],
)
def test_a_switch_in_each_spelling(lines, expected):
    for line in lines:
        assert parse(f"{line} -task_index -1 -model_dir -x_y") == Config("cifar10", None, "-x_y", enable_xla=expected)


def test_empty_values_are_the_defaults_and_choices_ignore_case():
    assert parse("--data_dir= -model_dir '' --tpu= --data_format= -ds OFF") == Config(
        "cifar10", distribution_strategy="off"
    )


def test_every_setting_has_a_flag_in_the_manual():
    manual = (Path(__file__).parents[3] / "docs/train.md").read_text()
    names = {option.name for option in flags.options() if not option.hidden}
    assert names == {field.name for field in dataclasses.fields(Config)} - {"recipe"}
    assert [name for name in names if f"-{name.replace('_', '-')}`" not in manual] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cifar10 -num_gpus 2", "--num-gpus is 2, and this process has 0 GPU(s)"),
        ("cifar10 -num_gpus 2 -distribution_strategy multi_worker_mirrored", "--num-gpus is 2"),
        ("cifar10 -num_gpus 2 -distribution_strategy off", "uses one device"),
        ("cifar10 -num_gups 2", "--num-gpus"),
        ("cifar10 --trian_steps=2", "--train-steps"),
        ("cifar10 --skip_eval=maybe", "--skip-eval is 'maybe'"),
        ("cifar10 -dtype fp8", "fp32, fp16, bf16"),
        ("cifar10 -dtype fp16 -loss_scale -1", "--loss-scale is '-1'"),
        ("cifar10 -resnet_size 50 -train_steps 0", "--train-steps is 0"),
        ("cifar10 -resnet_size 18", "6n + 2"),
        ("imagenet -resnet_size 20", "18, 34, 50"),
        ("digits -resnet_size 20", "trains no ResNet"),
        ("cifar10 --pretrained timm/resnet50.a1_in1k", "takes no --pretrained"),
        ("imagenet", "give --data-dir"),
        ("imagenet --data_dir=hdfs://name/imagenet", "cannot use hdfs://"),
        ("digits --model_dir=az://container/run", "cannot use az://"),
        ("digits --model_dir --skip_eval", "--model-dir has no value"),
        ("cifar10 -distribution_strategy tpu", "There is no TPU"),
        ("cifar10 -tpu local", "There is no TPU"),
        ("cifar10 -tpu my-pod", "names a remote TPU"),
        ("cifar10 -worker_hosts 127.0.0.1:1,127.0.0.1:2", "--task-index, from 0 to 1"),
        ("cifar10 -worker_hosts 127.0.0.1:1,127.0.0.1:2 -task_index 0 -ds mirrored", "each would train alone"),
        ("cifar10 -worker_hosts 127.0.0.1:1 --workers 2", "Use --hosts"),
        ("cifar10 -pruning_method magic", "polynomial_decay"),
        ("cifar10 -pruning_final_sparsity 1", "--pruning-final-sparsity is 1.0"),
        ("cifar10 -pruning_begin_step 9 -pruning_end_step 3", "--pruning-end-step is 3"),
    ],
)
def test_a_bad_flag_exits_2_and_is_named(line, message):
    assert message in command(f"train {line}", 2).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "strategy", "replicas", "idle"),
    [
        ("-ds off -num_gpus 0 -enable_xla -enable_eager", "DefaultStrategy", 1, ""),
        ("-ds default -noenable_xla -noenable_eager", "DefaultStrategy", 1, "--enable-xla --enable-eager"),
        ("-ds one_device -num_gpus 0 -num_packs 2 -ara nccl", "OneDeviceStrategy", 1, "--num-packs --all-reduce-alg"),
        ("-num_gpus -1 -num_packs 2 -all_reduce_alg hierarchical_copy", "MirroredStrategy", 4, "--all-reduce-alg"),
        ("-ds mirrored -loss_scale 8 -pruning_frequency 2", "MirroredStrategy", 4, "--loss-scale --pruning-frequency"),
        ("-worker_hosts 127.0.0.1:1 -ng 0 -synth -data_dir x", "MultiWorkerMirroredStrategy", 4, "--data-dir"),
    ],
)
def test_a_flag_has_its_effect_or_one_line(line, strategy, replicas, idle):
    config = parse(line)
    notices = list(config.notices())
    chosen = hardware.choose_strategy(config, notices.append)
    assert (type(chosen).__name__, chosen.num_replicas_in_sync) == (strategy, replicas)
    assert [notice.split()[0] for notice in notices] == idle.split()


def test_flags_that_tuned_tensorflow_get_a_line(capsys):
    assert parse("--tf_gpu_thread_mode=gpu_private -use_tensor_lr true") == Config("cifar10")
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "--tf-gpu-thread-mode",
        "--use-tensor-lr",
    ]


@pytest.mark.parametrize(
    ("line", "steps"), [("", 1820), ("-te 2", 20), ("-train_steps 25", 25), ("-te 1 -train_steps 25", 10)]
)
def test_the_length_of_a_run_of_ten_batches_an_epoch(line, steps):
    assert parse(line).steps(10) == steps


def test_run_synthetic_refuses_an_unknown_flag():
    with pytest.raises(instep.InputError, match="--skip-eval"):
        instep.testing.run_synthetic("cifar10", extra_flags=["-skip_evals"])


def test_empty_text_is_the_default_of_any_flag():
    assert flags.parse("cifar10", ["--batch_size=", "-num_gpus", "", "--learning_rate="]) == Config("cifar10")

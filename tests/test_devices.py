import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorflow as tf

from ksd_tf.commands import check_devices
from ksd_tf.config.settings import Settings
from ksd_tf.inference.networks import get_network_config
from ksd_tf.runtime import devices, gpus
from ksd_tf.training.batching import TRAINING_MEMORY_FRACTION, select_global_batch_size
from ksd_tf.training.memory import estimate_training_bytes
from tests.helpers import TINY_FLAGS
from tests.step_helpers import create_plan

CAPABILITIES = {"Tesla V100": (7, 0), "Tesla T4": (7, 5), "NVIDIA H100": (9, 0)}


@pytest.fixture
def select_gpus(monkeypatch, caplog):
    """A function that emulates a machine, and returns (usable GPU names, warnings)."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(gpus, "query_installed_gpus", gpus.query_installed_gpus.__wrapped__)
    monkeypatch.setattr(
        tf.config.experimental,
        "get_device_details",
        lambda gpu: {"device_name": gpu.name, "compute_capability": CAPABILITIES[gpu.name]},
    )

    def select(installed, cudnn_version):
        visible = [tf.config.PhysicalDevice(name, "GPU") for name in installed if cudnn_version]
        output = "".join(f"{name}, 16384\n" for name in installed)
        monkeypatch.setattr(subprocess, "check_output", lambda *args, **kwargs: output)
        monkeypatch.setattr(gpus, "_get_cudnn_version", lambda: cudnn_version)
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: list(visible))
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: list(visible))
        monkeypatch.setattr(
            tf.config, "set_visible_devices", lambda kept, _: visible.__setitem__(slice(None), kept)
        )
        usable = gpus.select_usable_gpus.__wrapped__()
        assert list(usable) == visible
        return [gpu.name for gpu in usable], caplog.messages

    return select


def test_gpu_without_extra_gets_one_line(select_gpus):
    usable, (message,) = select_gpus(["Tesla T4"], ())
    assert not usable and "Tesla T4" in message and "`gpu` extra" in message


def test_unsupported_gpu_is_hidden_with_one_line(select_gpus):
    usable, (message,) = select_gpus(["Tesla V100", "Tesla T4", "Tesla V100"], (9, 29))
    assert usable == ["Tesla T4"]
    assert "V100: its compute capability is 7.0, and cuDNN 9.29 needs 7.5" in message


def test_no_warning_if_nothing_is_wrong(select_gpus, monkeypatch):
    assert select_gpus([], ()) == ([], [])
    assert select_gpus(["Tesla V100"], (9, 10)) == (["Tesla V100"], [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_gpus(["Tesla T4"], ()) == ([], [])


def test_gpu_precision_and_memory(select_gpus):
    select_gpus(list(CAPABILITIES), (9, 10))
    _, t4, h100 = tf.config.get_visible_devices("GPU")
    mixed, modern = (
        devices.Devices(tf.distribute.get_strategy(), x) for x in ((h100, t4), (h100,))
    )
    assert [x.resolve_precision("auto") for x in (mixed, modern)] == ["float32", "bfloat16"]
    assert mixed.get_memory_bytes() == 16 * 2**30


@pytest.mark.parametrize(("gpu_names", "expected"), [((), "RING"), (("GPU:0",), "NCCL")])
def test_gpu_workers_communicate_through_nccl(monkeypatch, gpu_names, expected):
    def create_strategy(communication_options):
        extended = SimpleNamespace(should_checkpoint=True)
        return SimpleNamespace(options=communication_options, extended=extended)

    monkeypatch.setenv("TF_CONFIG", "{}")
    monkeypatch.setattr(devices, "select_usable_gpus", lambda: gpu_names)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", create_strategy)
    assert devices.initialize_devices.__wrapped__().strategy.options.implementation.name == expected


def test_all_reduce_max_is_traced_once():
    cluster = devices.Devices(devices.initialize_devices(2).strategy, (), has_workers=True)
    values = [1, -2.5, 2.0**40 + 1]
    assert [cluster.all_reduce_max(value) for value in values] == values
    assert cluster._reduce_max.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("preset", "gpu_count", "replicas", "image_count", "expected"),
    [
        *(("gpu", count, count, 50_000, 64 * count) for count in (1, 3, 5, 6, 7, 8)),
        ("gpu", 8, 8, 500, 248),
        ("gpu", 3, 3, 100, 66),
        ("gpu", 8, 128, 50_000, 4096),
        ("paper", 8, 8, 50_000, 64),
        ("cpu", 0, 2, 50_000, 64),
        ("cpu", 0, 3, 50_000, 66),
    ],
)
def test_default_global_batch_size(preset, gpu_count, replicas, image_count, expected):
    settings = Settings.from_dict({"preset": preset, "batch_size": 64})
    machine = SimpleNamespace(replicas=replicas, gpus=["GPU"] * gpu_count)
    assert select_global_batch_size(settings, machine, image_count) == expected


def test_new_run_stores_scaled_batch_size_unless_it_is_set():
    def get_batch_size(**settings):
        return create_plan(1100, preset="gpu", **settings).run.settings.batch_size

    assert get_batch_size(replicas=2, batch_size=None) == 2 * get_batch_size(batch_size=None)
    assert get_batch_size(replicas=2, batch_size=8) == 8


def test_accumulation_uses_fewest_microbatches_that_fit(monkeypatch):
    run = create_plan(batch_size=12).run
    assert run.settings.accumulation_steps == 1
    for fitting_size, expected in ((12, 1), (11, 2), (5, 3), (1, 6)):
        required = estimate_training_bytes(get_network_config(run), fitting_size) + 1
        total = required / TRAINING_MEMORY_FRACTION
        monkeypatch.setattr(devices.Devices, "get_memory_bytes", lambda self, total=total: total)
        assert create_plan(batch_size=12).run.settings.accumulation_steps == expected
    assert create_plan(batch_size=12, accumulation_steps=2).run.settings.accumulation_steps == 2


def test_devices_command_times_and_checks_each_precision(source, cli, monkeypatch):
    monkeypatch.setattr(check_devices, "TIMED_SECONDS", 0.2)
    flags = (*TINY_FLAGS, "--dataset", source, "--precision=bfloat16", "--json")
    exit_status, stdout, _ = cli("devices", *flags)
    single, mixed = json.loads(stdout)["checks"]
    assert exit_status == 0 and single["error"] < 1e-5 < mixed["error"] < 0.1
    assert not list(Path().iterdir())

"""Commands on this machine's GPUs. These tests skip where there is none."""

import json

import numpy as np
import pytest

import ksd_tf
from tests.helpers import TINY_FLAGS, spawn_command, wait_for_exit

pytestmark = pytest.mark.gpu


def run_command(*arguments):
    return json.loads(wait_for_exit(spawn_command(*arguments, "--json"))[0])


def test_gpu_outputs_match_the_cpus():
    result = run_command("devices", "--preset=gpu")
    assert "GPU" in result["devices"]
    assert all(check["error"] < 0.1 for check in result["checks"])


def test_gpu_run_resumes_and_samples_as_on_the_cpu():
    run_command("train", *TINY_FLAGS, "--steps=20", "--out=run")
    assert run_command("train", "--steps=30", "--out=run")["steps"] == 30
    run_command("sample", "run", "--count=8", "--out=samples.npz")
    expected = ksd_tf.load_run("run").generate_images(np.arange(8)).astype(int)
    assert np.abs(np.load("samples.npz")["images"] - expected).max() <= 1

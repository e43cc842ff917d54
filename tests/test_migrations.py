"""Runs that released versions wrote. Their expected values come from those versions."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from ksd_tf.errors import RunError
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run
from tests.training_helpers import train_without_export

FIXTURES = Path(__file__).parent / "fixtures"
ARCHITECTURES = ["compact", "dcgan", "resnet"]


def extract_run(name):
    with tarfile.open(FIXTURES / "format-1/architectures.tar.xz") as archive:
        members = [member for member in archive if member.name.split("/")[0] == name]
        archive.extractall(members=members, filter="data")
    with np.load(f"{name}/expected.npz") as expected:
        return dict(expected)


def assert_model_matches(directory, images, outputs):
    model, seeds = ksd_tf.load_run(directory), np.arange(3)
    labels = seeds if model.run.settings.conditional else None
    np.testing.assert_allclose(model.generate_images(seeds, labels), images.astype(int), atol=1)
    noise = np.random.RandomState(0).randint(0, 256, images.shape).astype(np.uint8)
    np.testing.assert_allclose(model.predict_discriminator(noise, labels), outputs, atol=1e-3)


@pytest.mark.parametrize("variant", ["", "-labels", "-attention", "-labels-attention"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_format_1_networks_give_the_released_results(architecture, variant):
    expected = extract_run(architecture + variant)
    assert_model_matches(architecture + variant, expected["images"], expected["outputs"])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_format_1_run_continues_as_the_release_did(architecture):
    expected = extract_run(name := f"{architecture}-labels-attention")
    assert train_without_export(out=name, steps=6).step == 6
    assert_model_matches(name, expected["images_at_step_6"], expected["outputs_at_step_6"])
    with np.load(checkpoints.paths(Path(name, "checkpoints"))[0]) as stored:
        assert json.loads(stored["meta"].tobytes())["format_version"] == 2
        assert "generator_adam/momentum/attention/gamma" in stored.files


def test_format_1_loss_scale_and_sample_count_are_kept():
    extract_run("compact-attention")
    checkpoint = Run.open("compact-attention").load_checkpoint()
    assert checkpoint.arrays["generator_loss_scale"]["dynamic_scale"] > 1000
    assert checkpoint.arrays["counters"]["step"] == 3
    assert checkpoint.progress.sample_count == 1000


def test_format_1_checkpoint_of_other_settings_is_rejected():
    extract_run("compact")
    record = Path("compact/run.json")
    record.write_text(record.read_text().replace('"attention": false', '"attention": true'))
    with pytest.raises(RunError, match=r"arrays; the settings in run\.json imply"):
        ksd_tf.load_run("compact")

"""Runs and browser set-up that the tests of sampling, exports and pages share."""

import shutil
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from tests.helpers import TINY, make_smooth_images

RUNS_DIRECTORY = tempfile.TemporaryDirectory(prefix="ksd-tf-runs-")
STYLE_SHAPE, STYLE_STAGE_COUNT = (16, 32, 4), 3
STYLE_CLASS_NAMES = ["<img src=x onerror=alert(1)>", "it's {{7*7}} ${7*7}"]
CHROMIUM_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-quic"]


@cache
def get_style_run():
    """The directory of a conditional, non-square, RGBA `style` run, trained once in a process."""
    colors = np.concat([make_smooth_images(40, seed=seed) for seed in (0, 1)], axis=2)
    images = np.concat([colors, colors[:, ::-1, :, :1]], axis=3)
    directory = Path(RUNS_DIRECTORY.name)
    dataset = directory / "sprites.npz"
    np.savez(dataset, images=images, labels=np.arange(40) % 2, class_names=STYLE_CLASS_NAMES)
    return ksd_tf.train(
        **TINY,
        dataset=dataset,
        architecture="style",
        resolution="32x16",
        feature_discriminator="none",
        augment=False,
        conditional=True,
        steps=2,
        out=directory / "style run",
        export_dir=directory / "models",
    )["run"]


@cache
def get_wide_run():
    """The directory of an unconditional grayscale run with kernels large enough to quantize."""
    directory = Path(RUNS_DIRECTORY.name)
    settings = TINY | {"width": 48, "latent_size": 32, "architecture": "compact", "steps": 20}
    return ksd_tf.train(
        **settings, dataset="digits", out=directory / "wide", export_dir=directory / "wide-models"
    )["run"]


def sample_images(run, **options):
    """The images that `sample` writes, as integers that can be subtracted."""
    with tempfile.TemporaryDirectory() as directory:
        result = ksd_tf.sample(run, out=Path(directory, "x.npz"), **options)
        with np.load(result["out"]) as arrays:
            return arrays["images"].astype(int)


def assert_images_close(actual, expected, tolerance=1):
    """float32 rounding depends on the batch size, and can move a pixel by one gray level."""
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.asarray(actual, int) - expected).max() <= tolerance


@contextmanager
def open_browser():
    """Yield headless Chromium, which can reach only 127.0.0.1."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()

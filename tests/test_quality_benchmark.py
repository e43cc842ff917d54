"""The quality benchmark must not mix results from different code or data."""

import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import quality
from tests.helpers import make_smooth_images


def run_benchmark(monkeypatch, dataset, *flags):
    monkeypatch.setattr(sys, "argv", ["quality", dataset, "--resolution=16", *flags])
    quality.main()


def test_checkout_without_the_package_is_rejected(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_benchmark(monkeypatch, "digits", "--checkout=old=1=missing")
    assert "missing holds no ksd_tf package" in capsys.readouterr().err


def test_results_of_another_dataset_with_the_same_file_name_are_rejected(monkeypatch):
    monkeypatch.setattr(quality, "train_product", lambda *_: {"steps": 1})
    monkeypatch.setattr(quality, "remove_alpha", lambda _: None)
    monkeypatch.setattr(quality, "compute_metrics", lambda *_: {"frechet": 1.0})
    for directory in ("a", "b"):
        Path(directory).mkdir()
        np.savez(f"{directory}/images.npz", images=make_smooth_images(20))
    for _ in range(2):
        run_benchmark(monkeypatch, "a/images.npz")
    with pytest.raises(SystemExit, match="for another dataset"):
        run_benchmark(monkeypatch, "b/images.npz")

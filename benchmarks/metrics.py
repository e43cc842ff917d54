"""The metrics' speed beside torch-fidelity and pytorch-fid, and their memory on 50,000 images."""

import argparse
import sys
from functools import partial

import numpy as np

from benchmarks.common import (
    PEERS,
    enter_scratch_directory,
    measure_best_seconds,
    measure_process,
    print_target_result,
)
from ksd_tf.metrics.distances import compute_frechet_distance
from ksd_tf.metrics.features.extractor import Extractor
from ksd_tf.pretrained.weights import PretrainedWeights

NEIGHBORS_SCRIPT = """
import numpy as np
from ksd_tf.metrics.neighbors import compute_manifold_metrics
compute_manifold_metrics(*np.random.default_rng(0).standard_normal((2, 50_000, {}), np.float32))
"""


def print_extraction_rates(random: np.random.Generator) -> None:
    for name, image_count in (("builtin", 4096), ("resnet18", 384), ("dinov2", 16)):
        extract = partial(Extractor(name), random.integers(0, 256, (image_count, 32, 32, 3), "u1"))
        print(f"{name}: {image_count / measure_best_seconds(extract):.1f} images a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peer_python", nargs="?", help="a Python with torch-fidelity and pytorch-fid"
    )
    parser.add_argument("--neighbor-features", type=int, default=2048, help="0 skips them")
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    print_extraction_rates(random)
    if not arguments.peer_python:
        return
    images = random.integers(0, 256, (64, 32, 32, 3), np.uint8)
    a, b = random.standard_normal((2, 5000, 2048), np.float32)
    with enter_scratch_directory():
        np.savez("inputs.npz", images=images, a=a, b=b)
        peer = measure_process(arguments.peer_python, PEERS / "metrics.py", "inputs.npz").result
    extractor = Extractor(
        "inception", PretrainedWeights("timm/inception_v3.tv_in1k", "").download()
    )
    rate = len(images) / measure_best_seconds(lambda: extractor(images))
    figures = f"{rate:.1f} against {peer['rate']:.1f} images a second"
    print_target_result("Inception as fast as torch-fidelity", figures, rate >= peer["rate"])
    seconds = measure_best_seconds(lambda: compute_frechet_distance(a, b), 1)
    error = abs(compute_frechet_distance(a, b) / peer["frechet"] - 1)
    figures = f"{seconds:.1f} against {peer['seconds']:.1f} s, differing by {error:.0e}"
    print_target_result(
        "Fréchet distance 2x as fast as pytorch-fid", figures, 2 * seconds <= peer["seconds"]
    )
    if arguments.neighbor_features:
        measurement = measure_process(
            sys.executable, "-c", NEIGHBORS_SCRIPT.format(arguments.neighbor_features)
        )
        print_target_result(
            "Neighbors under 4 GB",
            f"{measurement.peak_gb:.2f} GB, {measurement.seconds:.0f} s",
            measurement.peak_gb < 4,
        )


if __name__ == "__main__":
    main()

"""Score images against a real dataset: the one path of `evaluate`, `tune` and `compare`."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ksd_tf.config.defaults import Values
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.errors import DataError
from ksd_tf.image_grid import BACKGROUND_NAME
from ksd_tf.metrics import distances, neighbors
from ksd_tf.metrics.diversity import compute_diversity
from ksd_tf.metrics.neighbors import MIN_IMAGE_COUNT, NearestNeighbors, Radii

if TYPE_CHECKING:
    from ksd_tf.metrics.features.extractor import Extractor
    from ksd_tf.metrics.features.lpips import LPIPS
    from ksd_tf.metrics.features.network import Outputs


class Evaluator:
    """Holds the real side of an evaluation, which is computed once for any number of fake sets.

    Args:
        extractor: The feature extractor.
        real: All real images.
        real_count: The largest number of them to compare with.
        dataset_label: The protocol's name for `real`.
        split: The protocol's name for the part of that dataset that `real` is.
    """

    def __init__(
        self,
        extractor: Extractor,
        real: ImageDataset,
        real_count: int,
        dataset_label: str,
        split: str = "all",
    ) -> None:
        require_min_count("The number of real images", len(real))
        self.extractor, self._all_real, self._real = extractor, real, real.sample(real_count)
        self._origin = {"real": dataset_label, "split": split}
        self._radii_by_count: dict[int, Radii] = {}

    def get_protocol(self, fake_count: int, fake_channels: int = 3) -> Values:
        """Return everything that must be equal for two evaluations to be comparable."""
        real, preprocessing = self._real, self._real.preprocessing
        protocol: Values = self.extractor.protocol | self._origin
        protocol |= {
            "crop": preprocessing.crop,
            "resolution": real.resolution,
            "real_fingerprint": real.fingerprint(),
            "real_count": len(real),
            "fake_count": fake_count,
        }
        # Stored protocols lack these two, so they appear only where they apply.
        if preprocessing.resize_mode != "crop":
            protocol["resize_mode"] = preprocessing.resize_mode
        if 4 in (real.channels, fake_channels):
            protocol["background"] = BACKGROUND_NAME
        return protocol

    def compute_metrics(self, fake: ImageDataset) -> Values:
        """Return the overall metrics of all images in `fake`."""
        return self._compute_overall_metrics(self.extractor(fake.sample()))

    def compute_detailed_metrics(
        self, all_fake: ImageDataset, count: int, lpips: LPIPS | None = None
    ) -> Values:
        """Return the metrics of up to `count` of `all_fake`, with a baseline and by class."""
        require_min_count("The number of fake images", len(all_fake))
        real, fake = self._real, all_fake.sample(count)
        outputs = self.extractor.extract_cached(fake)
        labels = fake.labels if fake.class_names == real.class_names else None
        needs_labels = real.labels is not None and labels is None
        voters = NearestNeighbors(len(fake), neighbors.VOTER_COUNT) if needs_labels else None
        result = self._compute_overall_metrics(outputs, voters)
        result["floor"] = self._compute_baseline(outputs["features"])
        result["protocol"] = self.get_protocol(len(fake), fake.channels)
        result["available"] = {"real": len(self._all_real), "fake": len(all_fake)}
        if real.labels is not None:
            labels = neighbors.vote_labels(voters, real.labels) if voters else labels
            result["classes_from"] = "their nearest real images" if voters else "their own labels"
            result["by_class"] = [
                self._compute_class_metrics(label, outputs["features"][labels == label])
                for label in range(len(real.class_names))
            ]
        if lpips:
            fake_diversity = compute_diversity(lpips, fake, labels, len(real.class_names))
            real_diversity = compute_diversity(lpips, real, real.labels, len(real.class_names))
            result["lpips"] = {
                "fake": fake_diversity,
                "real": real_diversity,
                "protocol": lpips.protocol,
            }
            result["lpips_diversity"] = fake_diversity["mean"]
            rows = result.get("by_class", [])
            for row, pairs in zip(rows, fake_diversity["by_class"], strict=False):
                row["lpips_diversity"] = float(np.mean(pairs)) if pairs else None
        return result

    @cached_property
    def _real_features(self) -> np.ndarray:
        return self.extractor.extract_cached(self._real)["features"]

    def _compare_with_real(
        self, real_count: int, features: np.ndarray, voters: NearestNeighbors | None = None
    ) -> Values:
        real = self._real_features[:real_count]
        if real_count not in self._radii_by_count:
            self._radii_by_count[real_count] = neighbors.compute_radii(real)
        return compare_features(real, features, self._radii_by_count[real_count], voters)

    def _compute_overall_metrics(
        self, outputs: Outputs, voters: NearestNeighbors | None = None
    ) -> Values:
        metrics = self._compare_with_real(len(self._real), outputs["features"], voters)
        if self.extractor.gives_fid:
            metrics["fid"] = metrics["frechet"]
        if "logits" in outputs:
            name = "inception_score" if self.extractor.gives_fid else "classifier_score"
            mean, std = distances.compute_inception_score(outputs["logits"])
            metrics |= {name: mean, f"{name}_std": std}
        return metrics

    def _compute_baseline(self, fake: np.ndarray) -> Values | None:
        """Return what a perfect generator would score: real images against other real images.

        If the real set cannot supply both counts, they shrink, and `matched` scores the features
        `fake` at the smaller ones.
        """
        pool, requested_counts = self._real_features, (len(self._real), len(fake))
        unused = self._all_real.sample(sum(requested_counts)).select(slice(len(pool), None))
        if unused:
            pool = np.concat([pool, self.extractor.extract_cached(unused)["features"]])
        fake_count = min(len(fake), max(len(pool) // 2, len(unused)))
        real_count = min(len(self._real), len(pool) - fake_count)
        if min(real_count, fake_count) < MIN_IMAGE_COUNT:
            return None
        baseline = self._compare_with_real(real_count, pool[-fake_count:])
        baseline |= {"real_count": real_count, "fake_count": fake_count}
        if (real_count, fake_count) != requested_counts:
            baseline["matched"] = self._compare_with_real(real_count, fake[:fake_count])
        return baseline

    def _compute_class_metrics(self, label: int, fake: np.ndarray) -> Values:
        """Return one row of `by_class`. A class with too few images has only its counts."""
        real = self._real_features[self._real.labels == label]
        row = {
            "class": self._real.class_names[label],
            "real_count": len(real),
            "fake_count": len(fake),
        }
        is_large_enough = min(len(real), len(fake)) >= MIN_IMAGE_COUNT
        return row | compare_features(real, fake) if is_large_enough else row


def compare_features(
    real: np.ndarray,
    fake: np.ndarray,
    real_radii: Radii | None = None,
    voters: NearestNeighbors | None = None,
) -> Values:
    """Return the distances and neighbor metrics of features (N, d) and (M, d) in random order.

    `real_radii` and `voters` are as in `neighbors.compute_manifold_metrics`.
    """
    kid, standard_error = distances.compute_kid(real, fake)
    return {
        "frechet": distances.compute_frechet_distance(real, fake),
        "kid": kid,
        "kid_std": standard_error,
        **neighbors.compute_manifold_metrics(real, fake, real_radii, voters),
    }


def require_min_count(name: str, image_count: int) -> None:
    """Raise `DataError` if `image_count`, called `name`, is too small for the neighbor metrics."""
    if image_count < MIN_IMAGE_COUNT:
        raise DataError(
            f"Too few images. {name} must be at least {MIN_IMAGE_COUNT} to compute metrics; "
            f"got {image_count}."
        )

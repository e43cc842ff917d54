"""Options of `evaluate`."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field

from ksd_tf.config.base import BaseConfig, Text
from ksd_tf.config.features import FEATURE_EXTRACTORS, REDUCED_IMAGE_COUNT, select_default_features
from ksd_tf.config.options import MAX_COUNT
from ksd_tf.config.preprocessing import PreprocessingConfig

FeaturesName = Annotated[str, AfterValidator(FEATURE_EXTRACTORS.require_name)]


class ScoringOptions(BaseConfig):
    """The options that `evaluate`, `tune` and `compare` share."""

    features: FeaturesName | None = None
    """The network that images are compared in. All but builtin download their weights. Default:
    resnet18; builtin for digits; dinov2 for a run whose discriminator used resnet18."""
    weights: Text | None = None
    """A file with that network's weights, in place of the download."""
    count: int | None = Field(None, ge=1, le=MAX_COUNT)
    """Most fake images to use. Default: 10,000; 50,000 with inception; 1,000 if dinov2 is the
    default."""
    real_count: int | None = Field(None, ge=1, le=MAX_COUNT)
    """Most real images to use. Default: 10,000; 50,000 with inception; 1,000 if dinov2 is the
    default."""

    def resolve_scoring(self, dataset_name: str, feature_discriminator: str = "none") -> Self:
        """Return a copy in which `features`, `count` and `real_count` have values.

        Args:
            dataset_name: `DatasetSource.name` of the real images.
            feature_discriminator: That setting of the run, if there is one.
        """
        name = self.features or select_default_features(dataset_name, feature_discriminator)
        is_reduced = name == "dinov2" and not self.features
        image_count = REDUCED_IMAGE_COUNT if is_reduced else FEATURE_EXTRACTORS[name].image_count
        counts = {
            "count": self.count or self._get_default_count(image_count, is_reduced),
            "real_count": self.real_count or image_count,
        }
        return self.model_copy(update={"features": name, **counts})

    def _get_default_count(self, image_count: int, is_reduced: bool) -> int:
        return image_count


class EvaluateOptions(ScoringOptions, PreprocessingConfig):
    """The options of `evaluate`. Those that select a split or labels apply to `real`."""

    real: Text | None = None
    """The real images. Default: the run's training images."""
    fake: Text | None = None
    """The images to score, in place of a run."""
    lpips: bool = False
    """Measure diversity with LPIPS too. This downloads 550 MB once."""
    lpips_weights: Text | None = None
    """A file with VGG-16's weights, in place of the download."""
    lpips_heads: Text | None = None
    """A file with LPIPS's linear heads, in place of the download."""

"""The registry of feature extractors, and the rule that selects the default one."""

from dataclasses import dataclass

from ksd_tf.config.registry import LazyCallable, Registry

DEFAULT_IMAGE_COUNT, DEFAULT_TRIAL_SAMPLE_COUNT = 10_000, 2000
# dinov2 costs 20 times as much as resnet18, so it gets fewer images when no one asked for it.
REDUCED_IMAGE_COUNT, REDUCED_TRIAL_SAMPLE_COUNT = 1000, 500


@dataclass(frozen=True)
class FeatureExtractorSpec:
    """A registered feature extractor. See `register_features`."""

    network: LazyCallable
    load_weights: LazyCallable | None
    resizing: str
    batch_size: int
    image_count: int
    is_cacheable: bool


FEATURE_EXTRACTORS = Registry[FeatureExtractorSpec]("feature extractor")


def register_features(
    name: str,
    network: LazyCallable,
    *,
    load_weights: LazyCallable | None = None,
    resizing: str = "by the extractor",
    batch_size: int = 32,
    image_count: int = DEFAULT_IMAGE_COUNT,
    is_cacheable: bool = False,
) -> None:
    """Make a feature extractor available to `evaluate`, `tune` and `compare` as `features=name`.

    Args:
        name: The name that protocols and studies store.
        network: A TensorFlow function `network(images, weights)`. `images` are float32 RGB
            (B, H, W, 3) from 0 to 255, and `weights` maps names to NumPy arrays. It returns
            features (B, d), or a dict of `features` and a classifier's `logits` (B, classes).
            It is traced, so it must not create variables. It may be a "module:attribute" name.
        load_weights: Maps the `weights` option, a path or None, to `weights` and a string that
            identifies them in the protocol. Default: reads that .safetensors or .npz file, if any.
        resizing: How `network` resizes images, for the protocol, such as "bilinear to 96 px".
        batch_size: The largest number of images in a call.
        image_count: The default of `evaluate`'s `count` and of every command's `real_count`.
        is_cacheable: Whether features may be cached on disk. The cache is keyed by `name`,
            `resizing` and the weights, so one of them must change whenever `network` does.
    """
    spec = FeatureExtractorSpec(
        network, load_weights, resizing, batch_size, image_count, is_cacheable
    )
    FEATURE_EXTRACTORS.register(name, spec)


def select_default_features(dataset_name: str, feature_discriminator: str = "none") -> str:
    """Return the extractor for a dataset's name and a run's `feature_discriminator` setting."""
    if feature_discriminator == "resnet18":
        return "dinov2"  # a network that the generator trained against would favor it
    return "builtin" if dataset_name == "digits" else "resnet18"


def _register_builtins() -> None:
    published = "ksd_tf.pretrained.weights:{}.load".format
    extractors = {
        "builtin": ("ksd_tf.metrics.features.builtin:create_weights", "bilinear to 32 px", 128),
        "resnet18": (published("RESNET18"), "bilinear to 96 px", 96),
        "dinov2": (published("DINOV2"), "bicubic to 224 px", 2),
        "inception": (published("INCEPTION_2015"), "TensorFlow 1 bilinear to 299 px", 8),
    }
    for name, (load_weights, resizing, batch_size) in extractors.items():
        register_features(
            name,
            f"ksd_tf.metrics.features.{name}:extract_features",
            load_weights=load_weights,
            resizing=resizing,
            batch_size=batch_size,
            image_count=50_000 if name == "inception" else DEFAULT_IMAGE_COUNT,  # as FID specifies
            is_cacheable=True,
        )
    FEATURE_EXTRACTORS.mark_builtin()


_register_builtins()

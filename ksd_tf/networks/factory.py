"""Build a registered architecture's networks, and check them against the blueprint."""

import keras

from ksd_tf.config.extensions import ARCHITECTURES
from ksd_tf.config.registry import LazyCallable, resolve_callable
from ksd_tf.errors import SettingsError
from ksd_tf.networks.blueprint import Blueprint
from ksd_tf.networks.feature_heads import add_feature_heads


def generator(plan: Blueprint) -> keras.Model:
    """Build the generator of `plan.architecture`.

    Args:
        plan: The networks' settings.

    Returns:
        A model from latents (B, latent_size), or `[latents, labels]` if there are classes, to
        images (B, H, W, C) in [-1, 1].
    """
    build = ARCHITECTURES[plan.architecture].build_generator
    return _build_network(build, plan, "generator", (plan.latent_size,), plan.image_shape)


def discriminator(plan: Blueprint) -> keras.Model:
    """Build the discriminator of `plan.architecture`.

    Args:
        plan: The networks' settings.

    Returns:
        A model from images (B, H, W, C), or `[images, labels]` if there are classes, to outputs
        (B, heads · outputs). A loss applies to each head separately.
    """
    build = ARCHITECTURES[plan.architecture].build_discriminator
    model = _build_network(build, plan, "discriminator", plan.image_shape, (plan.outputs,))
    return add_feature_heads(model, plan) if plan.feature_discriminator == "resnet18" else model


def _build_network(
    build: LazyCallable,
    blueprint: Blueprint,
    role: str,
    input_shape: tuple[int, ...],
    output_shape: tuple[int, ...],
) -> keras.Model:
    model = resolve_callable(build)(blueprint)
    subject = f"The {role} of the architecture {blueprint.architecture!r}"
    if not getattr(model, "inputs", None):
        raise SettingsError(f"{subject} must be a Keras model that starts with keras.Input.")
    expected = [tuple(input_shape), *[()] * bool(blueprint.classes), tuple(output_shape)]
    actual = [tuple(tensor.shape[1:]) for tensor in (*model.inputs, *model.outputs)]
    if role == "discriminator" and len(actual[-1]) == 1 and not actual[-1][0] % blueprint.outputs:
        expected[-1] = actual[-1]  # any number of heads
    if actual != expected:
        raise SettingsError(
            f"{subject} has input and output shapes {actual}; expected {expected}, "
            "without the batch axis."
        )
    return model

"""The inputs and outputs that the built-in architectures share."""

import keras
from keras import KerasTensor, layers

from ksd_tf.networks.blueprint import Blueprint


def create_latent_input(blueprint: Blueprint) -> KerasTensor:
    return keras.Input((blueprint.latent_size,), name="latent")


def create_image_input(blueprint: Blueprint) -> KerasTensor:
    return keras.Input(tuple(blueprint.image_shape), dtype=blueprint.compute_dtype, name="image")


def create_label_input(blueprint: Blueprint) -> KerasTensor | None:
    return keras.Input((), dtype="int32", name="label") if blueprint.classes else None


def encode_label(label: KerasTensor | None, blueprint: Blueprint) -> KerasTensor | None:
    return None if label is None else keras.ops.one_hot(label, blueprint.classes)


def create_model(
    x: KerasTensor, label: KerasTensor | None, outputs: KerasTensor, name: str
) -> keras.Model:
    return keras.Model(x if label is None else [x, label], outputs, name=name)


def create_style_generator(
    mapping: keras.Model, synthesis: keras.Model, blueprint: Blueprint
) -> keras.Model:
    """Return a generator that passes the output of `mapping` to each input of `synthesis`."""
    latent, label = create_latent_input(blueprint), create_label_input(blueprint)
    w = mapping(latent if label is None else [latent, label])
    return create_model(latent, label, synthesis([w] * len(synthesis.inputs)), "generator")


def pad_image(image: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    """Pad to a size that every stage can halve."""
    margins = _get_margins(blueprint)
    return layers.ZeroPadding2D(margins, dtype=blueprint.dtype)(image) if any(margins) else image


def crop_image(x: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    """Remove the margins that `pad_image` adds."""
    margins = _get_margins(blueprint)
    return layers.Cropping2D(margins, dtype=blueprint.dtype)(x) if any(margins) else x


def apply_image_output(x: KerasTensor, blueprint: Blueprint) -> KerasTensor:
    """Crop `x`, and map its values to [-1, 1]."""
    return layers.Activation("tanh", dtype=blueprint.dtype)(crop_image(x, blueprint))


def _get_margins(blueprint: Blueprint) -> tuple[int, ...]:
    sizes = zip(blueprint.base_shape, blueprint.image_shape[:2], strict=True)
    return tuple(((base << blueprint.upsample_count) - size) // 2 for base, size in sizes)

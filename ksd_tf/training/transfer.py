"""Start a run from another run's weights, matched by name.

The runs may differ in resolution, width, channels and classes. Stage 0 is the innermost, so a
higher resolution keeps the parent's stages and adds new outer ones. The built-in layer names say
which axes hold pixels, channels or classes; any other axis keeps its leading entries.
"""

import logging
import math
from dataclasses import dataclass

import numpy as np

from ksd_tf.errors import SettingsError
from ksd_tf.inference.networks import get_network_config
from ksd_tf.networks import Blueprint
from ksd_tf.runs.run import Run
from ksd_tf.training.gan import GAN
from ksd_tf.training.state import get_state_variables

log = logging.getLogger(__name__)
NETWORK_GROUPS = ("generator", "discriminator", "average")
NEW_WEIGHT_SCALE = 0.1  # added units start small, so that they barely change the parent's function
OPAQUE_BIAS = 2.0  # an alpha of tanh(2), which is nearly opaque and still has a gradient
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def transfer_networks(parent: Run, run: Run, gan: GAN) -> None:
    """Assign the weights of `parent`'s latest checkpoint to `gan`, the new model of `run`."""
    arrays, groups = parent.load_checkpoint(NETWORK_GROUPS).arrays, get_state_variables(gan)
    adapter = WeightAdapter(
        get_network_config(parent),
        get_network_config(run),
        parent.data.class_names,
        run.data.class_names,
    )
    if not arrays["generator"].keys() & groups["generator"].keys():
        raise SettingsError(f"No generator variable of {parent.directory} is in the new generator.")
    for group in NETWORK_GROUPS:
        for name, variable in groups[group].items():
            if name in arrays[group]:
                variable.assign(adapter.adapt_weight(name, arrays[group][name], variable.numpy()))
            elif name.endswith("to_image/kernel"):  # a new stage's residual image
                variable.assign(variable.numpy() * NEW_WEIGHT_SCALE)
    names = [(group, name) for group in NETWORK_GROUPS[:2] for name in groups[group]]
    count = sum(name in arrays[group] for group, name in names)
    log.info(f"Fine-tuning: {count:,} of {len(names):,} variables start from {parent.directory}")


@dataclass(frozen=True)
class WeightAdapter:
    """Converts weights from the networks of `source` to those of `target`."""

    source: Blueprint
    target: Blueprint
    source_classes: list[str]
    target_classes: list[str]

    def adapt_weight(self, name: str, weight: np.ndarray, initial: np.ndarray) -> np.ndarray:
        """Return the source's `weight`, in the shape of the target's `initial` value."""
        adapted = self._adapt_shape(name, weight, initial)
        is_equalized = self.target.architecture == "style" and name.endswith("/kernel")
        if is_equalized and not name.startswith(("attention/", "class_embedding/", "feature_head")):
            # These layers divide their kernel by the square root of its fan-in.
            return adapted * math.sqrt(math.prod(initial.shape[:-1]) / math.prod(weight.shape[:-1]))
        return adapted

    def _adapt_shape(self, name: str, weight: np.ndarray, initial: np.ndarray) -> np.ndarray:
        layer, _, kind = name.partition("/")
        if weight.ndim != initial.ndim or (kind == "vector" and weight.shape != initial.shape):
            return initial
        class_count = len(self.source_classes)
        if layer.endswith("to_image") and kind in ("kernel", "bias"):
            # `style` sums an image for each stage, so only the first may add the opacity.
            is_offset = name in ("to_image/bias", "stage_0_to_image/bias", "palette_to_image/bias")
            weight = self._convert_output_channels(weight, is_offset)
        elif layer.endswith("from_image") and kind == "kernel":
            weight = self._convert_input_channels(weight)
        elif layer == "projection":
            weight = self._select_class_rows(weight) if kind == "kernel" else weight
            return self._copy_feature_map(weight, initial, axis=weight.ndim - 1)
        elif layer.endswith("_latent_affine") and kind == "kernel":
            weight = self._select_class_rows(weight)
        elif name == "prior/frequencies":
            if self.source_classes and self.target_classes:
                return self._select_classes(weight, axis=0)
            return np.broadcast_to(weight.mean(axis=0), initial.shape)
        elif name == "output/kernel":
            return self._copy_feature_map(weight, initial, axis=0)
        elif name == "constant/constant":
            return self._copy_feature_map(weight.ravel(), initial.ravel(), 0).reshape(initial.shape)
        elif name == "class_embedding/kernel" and len(weight) == class_count:
            weight = self._select_classes(weight, axis=0)
        elif layer.endswith("_modulation") and len(weight) == class_count:
            weight = self._select_classes(weight, axis=0)  # each row is a scale, then a shift
            return _copy_blocks(weight, initial, axis=1, block_count=2)
        elif layer.endswith("class_projection") and _is_multiple(weight.shape[-1], class_count):
            axis = weight.ndim - 1
            weight = self._select_classes(_split_axis(weight, axis, class_count), axis)
            weight = weight.reshape(*weight.shape[:axis], -1)
            return _copy_blocks(weight, initial, axis, block_count=len(self.target_classes))
        return _copy_overlap(weight, initial)

    def _select_class_rows(self, kernel: np.ndarray) -> np.ndarray:
        """Match the classes of a `kernel` whose input may be a latent and a one-hot label."""
        if len(kernel) != self.source.latent_size + len(self.source_classes):
            return kernel
        latent_rows, class_rows = np.split(kernel, [self.source.latent_size])
        return np.concat([latent_rows, self._select_classes(class_rows, axis=0)])

    def _select_classes(self, weight: np.ndarray, axis: int) -> np.ndarray:
        """Match classes by name. A new class starts from the mean of the source's classes."""
        source, target = self.source_classes, self.target_classes
        if not source or (len(source) == len(target) and set(source).isdisjoint(target)):
            return weight
        indices = {name: index for index, name in enumerate(source)}
        extended = np.concat([weight, weight.mean(axis, keepdims=True)], axis=axis)
        return extended.take(np.array([indices.get(name, -1) for name in target], int), axis)

    def _convert_output_channels(self, weight: np.ndarray, is_offset: bool) -> np.ndarray:
        if weight.shape[-1] != self.source.channels:
            return weight
        converted = weight @ get_channel_matrix(self.source.channels, self.target.channels)
        if is_offset and self.source.channels < self.target.channels == 4:
            converted[..., 3] = OPAQUE_BIAS
        return converted

    def _convert_input_channels(self, kernel: np.ndarray) -> np.ndarray:
        """Make `kernel` (..., blocks * C, filters) convert its input to the source's channels."""
        if kernel.shape[-2] % self.source.channels:
            return kernel
        blocks = kernel.reshape(*kernel.shape[:-2], -1, self.source.channels, kernel.shape[-1])
        converted = get_channel_matrix(self.target.channels, self.source.channels) @ blocks
        return converted.reshape(*kernel.shape[:-2], -1, kernel.shape[-1])

    def _copy_feature_map(self, weight: np.ndarray, initial: np.ndarray, axis: int) -> np.ndarray:
        """Copy an `axis` that is a flattened (height, width, filters), resizing the first two."""
        (height, width), (new_height, new_width) = self.source.base_shape, self.target.base_shape
        if weight.shape[axis] % (height * width) or initial.shape[axis] % (new_height * new_width):
            return _copy_overlap(weight, initial)
        rows, columns = np.indices((new_height, new_width))
        nearest = rows * height // new_height * width + columns * width // new_width
        resized = _split_axis(weight, axis, height * width).take(nearest.ravel(), axis)
        return _copy_overlap(resized, _split_axis(initial, axis, nearest.size)).reshape(
            initial.shape
        )


def get_channel_matrix(source_channels: int, target_channels: int) -> np.ndarray:
    """Return the matrix (source, target) that converts a pixel. A new alpha channel is 0."""
    matrix = np.eye(source_channels, target_channels, dtype=np.float32)
    if source_channels == 1:
        matrix[0, :3] = 1
    elif target_channels == 1:
        matrix[:3, 0] = LUMA_WEIGHTS
    return matrix


def _is_multiple(size: int, divisor: int) -> bool:
    return divisor > 0 and size % divisor == 0


def _split_axis(array: np.ndarray, axis: int, block_count: int) -> np.ndarray:
    return array.reshape(*array.shape[:axis], block_count, -1, *array.shape[axis + 1 :])


def _copy_blocks(
    weight: np.ndarray, initial: np.ndarray, axis: int, block_count: int
) -> np.ndarray:
    """Copy the overlap within each of `block_count` equal parts of `axis`."""
    blocks = (_split_axis(array, axis, block_count) for array in (weight, initial))
    return _copy_overlap(*blocks).reshape(initial.shape)


def _copy_overlap(weight: np.ndarray, initial: np.ndarray) -> np.ndarray:
    result = np.array(initial * NEW_WEIGHT_SCALE if initial.ndim > 1 else initial)
    overlap = tuple(slice(min(sizes)) for sizes in zip(weight.shape, initial.shape, strict=True))
    result[overlap] = weight[overlap]
    return result

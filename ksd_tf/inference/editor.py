"""Apply the edits of `sample` to latents, and generate the images or video frames."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ksd_tf.config.options.sample import SampleOptions
from ksd_tf.data.image_dataset import get_chunk_size
from ksd_tf.errors import DataError, SettingsError
from ksd_tf.inference.directions import compute_directions
from ksd_tf.inference.interpolation import blend_latents, create_loop
from ksd_tf.inference.selection import Selection
from ksd_tf.networks.sampler import Sampler
from ksd_tf.progress import iterate_slices

DEFAULT_MIX_FRACTION = 0.5


class LatentEditor:
    """Edits in W or Z, in this order: variation, mixing, truncation, directions.

    Args:
        sampler: The generator.
        num_classes: Its number of classes, or 0.
    """

    def __init__(self, sampler: Sampler, num_classes: int) -> None:
        self._sampler, self._num_classes = sampler, num_classes

    @cached_property
    def directions(self) -> np.ndarray:
        """The principal directions (K, D), each one standard deviation long."""
        return compute_directions(self._sampler, self._num_classes)

    def validate_edits(self, selection: Selection, options: SampleOptions) -> None:
        """Raise a `UserError` for latents, stages or directions that the generator lacks."""
        sampler = self._sampler
        shapes: list[tuple[int, ...]] = [(sampler.latent_size,)]
        shapes += [(sampler.stage_count, sampler.style_size)] if sampler.stage_count else []
        if selection.latents is not None and selection.latents.shape[1:] not in shapes:
            expected = " or ".join(f"(count, {', '.join(map(str, shape))})" for shape in shapes)
            raise DataError(
                f"{options.latents}: the latents have shape {selection.latents.shape}; this "
                f"generator expects {expected}."
            )
        if stages := options.parse_mix_stages():
            if not sampler.stage_count:
                raise SettingsError(
                    "mix_stages requires a style-based generator, such as style or mixture. "
                    "Without mix_stages, mix_seed blends any generator's latents."
                )
            if min(stages) < 0 or max(stages) >= sampler.stage_count:
                raise SettingsError(
                    f"mix_stages must be from 0 to {sampler.stage_count - 1}; "
                    f"got {options.mix_stages}."
                )
        if (offsets := options.parse_directions()) and max(offsets) >= len(self.directions):
            raise SettingsError(
                f"directions must have indices from 0 to {len(self.directions) - 1} for this "
                f"generator; got {max(offsets)}."
            )

    def iterate_images(self, selection: Selection, options: SampleOptions) -> Iterator[np.ndarray]:
        """Yield the selection's images in uint8 chunks (n, H, W, C) of bounded size."""
        offset = self._compute_offset(options)
        for part in self._iterate_chunks(len(selection), "Sampling"):
            latents = self._compute_latents(selection, options, part) + offset
            yield self._sampler.from_latents(latents, selection.get_labels(part))

    def iterate_frames(
        self, selection: Selection, options: SampleOptions, frame_count: int
    ) -> Iterator[np.ndarray]:
        """Yield the `frame_count` frames (H, W, C) of a loop through the selection's images.

        A single image animates its edits: the loop moves from the image to its mix and back, and
        oscillates between plus and minus the offset of the directions.
        """
        keyframe_count, offset = len(selection), self._compute_offset(options)
        keyframes = self._compute_latents(selection, options, slice(0, keyframe_count))
        if keyframe_count == 1:
            unmixed = options.model_copy(update={"mix_seed": None})
            keyframes = np.concat(
                [self._compute_latents(selection, unmixed, slice(0, 1)), keyframes]
            )
        loop = create_loop(keyframes)
        for part in self._iterate_chunks(frame_count, "Rendering frames"):
            positions = np.arange(part.start, part.stop) * keyframe_count / frame_count
            latents = loop(positions * len(keyframes) / keyframe_count)
            amplitudes = np.sin(2 * np.pi * positions) if keyframe_count == 1 else 1
            latents += np.reshape(amplitudes, (-1, *[1] * (latents.ndim - 1))) * offset
            labels = selection.get_labels(np.rint(positions).astype(int) % keyframe_count)
            yield from self._sampler.from_latents(latents, labels)

    def _iterate_chunks(self, count: int, task: str) -> Iterator[slice]:
        return iterate_slices(count, get_chunk_size(self._sampler.shape), task)

    def _compute_latents(
        self, selection: Selection, options: SampleOptions, part: slice
    ) -> np.ndarray:
        """Return the latents or styles of rows `part`, with every edit but the directions."""
        sampler, labels = self._sampler, selection.get_labels(part)
        indices = np.arange(part.start, part.stop)

        def map_seeds(seeds: np.ndarray) -> np.ndarray:
            return sampler.map_latents(sampler.latents(seeds), labels)

        if selection.seeds is not None:
            latents, first_seed = map_seeds(selection.seeds[part]), selection.seeds[0]
        else:
            assert selection.latents is not None
            latents, first_seed = sampler.map_latents(selection.latents[part], labels), 0
        if options.variation:
            varied = blend_latents(latents, map_seeds(first_seed + indices), options.variation)
            varied[indices == 0] = latents[indices == 0]
            latents = varied
        if options.mix_seed is not None:
            others = map_seeds(np.full(len(indices), options.mix_seed))
            latents = blend_latents(latents, others, self._get_mix_fractions(options))
        return sampler.truncate_latents(latents, labels, options.truncation)

    def _get_mix_fractions(self, options: SampleOptions) -> np.ndarray | float:
        fraction, stages = options.mix_fraction, options.parse_mix_stages()
        if stages is None:
            return DEFAULT_MIX_FRACTION if fraction is None else fraction
        is_mixed = np.isin(np.arange(self._sampler.stage_count), stages)
        return np.asarray(is_mixed[:, None] * (1 if fraction is None else fraction))

    def _compute_offset(self, options: SampleOptions) -> np.ndarray | float:
        offsets = options.parse_directions()
        return sum(offset * self.directions[index] for index, offset in offsets.items())

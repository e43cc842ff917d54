"""Read checkpoints of earlier formats.

Format 1 stored each group as a list, in the order of Keras's `model.weights`. This module states
that order, so the migration does not depend on how the architectures are built today.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ksd_tf.errors import RunError
from ksd_tf.runs.format import read_record

FORMAT_1_SAMPLE_COUNT = 1000
_NORM_VARIABLES = ("gamma", "beta", "moving_mean", "moving_variance")
_NON_TRAINABLE = ("/moving_mean", "/moving_variance", "/vector")

type _Arrays = dict[str, dict[str, np.ndarray]]


def name_format_1_arrays(arrays: _Arrays, path: Path) -> _Arrays:
    """Replace the indices in each group of the format 1 checkpoint at `path` with names."""
    record = read_record(path.parent.parent / "run.json")
    settings = record["settings"]
    networks = Format1Networks(
        settings["architecture"],
        settings["resolution"],
        bool(record["data"]["class_names"]),
        settings["attention"],
        settings["spectral_norm"] != "none",
    )
    names = {"counters": ["step", "augment_probability"]}
    for role, variables in networks.list_variables().items():
        trainable = [name for name in variables if not name.endswith(_NON_TRAINABLE)]
        moments = [f"{moment}/{name}" for moment in ("momentum", "velocity") for name in trainable]
        names[role], names[f"{role}_adam"] = variables, ["iterations", *moments]
        names[f"{role}_loss_scale"] = ["dynamic_scale", "step_counter"]
        if role == "generator":
            names |= {"average": trainable, "last": variables, "best": variables}
    for group, indexed in arrays.items():
        if len(indexed) != len(names[group]):
            raise RunError(
                f"The group {group!r} of {path} has {len(indexed)} arrays; the settings in "
                f"run.json imply {len(names[group])}."
            )
    return {
        group: {name: indexed[str(index)] for index, name in enumerate(names[group])}
        for group, indexed in arrays.items()
    }


@dataclass(frozen=True)
class Format1Networks:
    """The settings on which the order of a format 1 checkpoint depends."""

    architecture: str
    resolution: int
    conditional: bool
    attention: bool
    spectral_norm: bool

    def list_variables(self) -> dict[str, list[str]]:
        """Return the variable names of "generator" and "discriminator", in the stored order."""
        return {
            "generator": list(self._iterate_generator()),
            "discriminator": list(self._iterate_discriminator()),
        }

    @property
    def _upsample_count(self) -> int:
        return int(math.log2(self.resolution / 4))

    def _iterate_generator(self) -> Iterator[str]:
        # Keras orders layers by depth, which puts a modulation table ahead of its stage.
        count = self._upsample_count
        if self.architecture == "resnet":
            yield from self._list_modulation("stage_1_norm")
            yield from _list_layer("projection")
            for stage in range(1, count + 1):
                name, has_attention = f"stage_{stage}", self._has_attention(stage)
                next_norm = f"stage_{stage + 1}_norm" if stage < count else "output_norm"
                yield from _list_norm(f"{name}_norm")
                yield from self._list_modulation(f"{name}_up")
                conv = _list_normalized_conv(f"{name}_up")
                shortcut = _list_layer(f"{name}_shortcut")
                yield from conv + shortcut if self.conditional else shortcut + conv
                yield from [] if has_attention else self._list_modulation(next_norm)
                yield from _list_layer(name)
                yield from self._list_modulation(next_norm) if has_attention else []
                yield from self._list_attention(stage, spectral_norm=False)
            yield from _list_norm("output_norm")
        else:
            is_compact = self.architecture == "compact"
            last = count - is_compact
            yield from self._list_modulation("stage_0" if is_compact else "stage_1")
            yield from _list_layer("projection")
            if is_compact:
                yield from _list_norm("stage_0") + self._list_modulation("stage_1")
            for stage in range(1, last + 1):
                yield from _list_normalized_conv(f"stage_{stage}")
                yield from self._list_modulation(f"stage_{stage + 1}") if stage < last else []
                yield from self._list_attention(stage, spectral_norm=False)
        yield from _list_layer("to_image")

    def _iterate_discriminator(self) -> Iterator[str]:
        is_compact = self.architecture == "compact"
        suffixes = {"compact": [""], "dcgan": ["_down", ""], "resnet": ["", "_shortcut", "_down"]}
        outermost = self._upsample_count - is_compact
        yield from _list_layer("from_image", self.spectral_norm)
        yield from self._list_attention(outermost, self.spectral_norm)
        for stage in reversed(range(outermost)):
            for suffix in suffixes[self.architecture]:
                yield from _list_layer(f"stage_{stage}{suffix}", self.spectral_norm)
            yield from self._list_attention(stage, self.spectral_norm)
        if self.conditional:
            yield from _list_layer("class_projection", self.spectral_norm)
        yield from _list_layer("output", self.spectral_norm)

    def _has_attention(self, stage: int) -> bool:
        return self.attention and stage == min(2, self._upsample_count - 1)

    def _list_attention(self, stage: int, spectral_norm: bool) -> list[str]:
        if not self._has_attention(stage):
            return []
        layers = (
            _list_layer(f"attention/{name}", spectral_norm) for name in ("query", "key", "value")
        )
        return ["attention/gamma", *(name for layer in layers for name in layer)]

    def _list_modulation(self, layer: str) -> list[str]:
        return [f"{layer}_modulation/kernel"] if self.conditional else []


def _list_layer(layer: str, spectral_norm: bool = False) -> list[str]:
    return [f"{layer}/kernel", f"{layer}/bias", *([f"{layer}/vector"] if spectral_norm else [])]


def _list_norm(layer: str) -> list[str]:
    return [f"{layer}/{variable}" for variable in _NORM_VARIABLES]


def _list_normalized_conv(layer: str) -> list[str]:
    return [f"{layer}/kernel", *_list_norm(f"{layer}/norm")]

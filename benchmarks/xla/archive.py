"""The files of a replay directory. They are small, because they are copied to another machine.

DIRECTORY/images.npz holds the dataset, DIRECTORY/resnet18.npz the scorer's weights, and
DIRECTORY/programs/NAME.npz one training step. Programs share their large constants, such as a
pretrained backbone, through DIRECTORY/programs/constants.npz.
"""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES_FILE, SCORER_FILE, PROGRAMS_DIRECTORY = "images.npz", "resnet18.npz", "programs"
MAX_STRIP_HEIGHT = 2**15  # JPEG allows 65,535
QUANTILE_COUNT = 1024
CONSTANTS_FILE = "constants.npz"
LARGE_CONSTANT = re.compile(r"(?<=0x)[0-9A-F]{16384,}")
CONSTANT_REFERENCE = re.compile(r"(?<=0x)sha256_[0-9a-f]{64}")


@dataclass(frozen=True)
class Program:
    """Two StableHLO modules, each from (*state, *inputs) to (*state, output).

    Attributes:
        train_step: Takes uint8 images and, if `num_classes` is not 0, int32 labels. It returns one
            float32 for each of `statistics`.
        generate_images: Takes latents and any labels, and returns uint8 images of the EMA weights.
        state_shapes: The shape of each variable.
        batch_shape: The shape of one step's images.
        latent_shape: The shape of the latents.
        num_classes: 0 if the networks are unconditional.
        mirror: Whether to train on horizontally flipped images too.
        statistics: The names of `train_step`'s results.
        settings: The run's settings, for the record.
    """

    train_step: str
    generate_images: str
    state_shapes: list[list[int]]
    batch_shape: list[int]
    latent_shape: list[int]
    num_classes: int = 0
    mirror: bool = False
    statistics: Sequence[str] = ("discriminator_loss", "generator_loss")
    settings: dict = field(default_factory=dict)


def summarize_distribution(values: np.ndarray) -> np.ndarray:
    """Return quantiles, from which `load_program` samples an i.i.d. initial weight again."""
    if values.size <= QUANTILE_COUNT:
        return values
    midpoints = np.linspace(0, 1, 2 * QUANTILE_COUNT + 1)[1::2]
    return np.quantile(values, midpoints).astype(values.dtype)


def save_program(path: Path, program: Program, state: Sequence[np.ndarray]) -> None:
    """Write `program`. Each entry of `state` is an initial value, or its quantiles."""
    constants = _load_constants(path)

    def store_constant(match: re.Match) -> str:
        content = bytes.fromhex(match[0])
        name = f"sha256_{sha256(content).hexdigest()}"
        constants[name] = np.frombuffer(content, np.uint8)
        return name

    text = LARGE_CONSTANT.sub(store_constant, json.dumps(asdict(program)))
    np.savez_compressed(path.with_name(CONSTANTS_FILE), **constants)
    metadata = np.frombuffer(text.encode(), np.uint8)
    np.savez_compressed(path, metadata=metadata, **{f"state_{i}": x for i, x in enumerate(state)})


def load_program(path: Path, seed: int = 0) -> tuple[Program, list[np.ndarray]]:
    """Return a program and its initial state. `seed` fixes the weights that are sampled."""
    rng, constants = np.random.default_rng(seed), _load_constants(path)
    with np.load(path) as archive:
        text = archive["metadata"].tobytes().decode()
        text = CONSTANT_REFERENCE.sub(lambda m: constants[m[0]].tobytes().hex().upper(), text)
        program = Program(**json.loads(text))
        stored = [archive[f"state_{index}"] for index in range(len(program.state_shapes))]
    return program, [
        value if value.shape == tuple(shape) else rng.choice(value, shape)
        for value, shape in zip(stored, program.state_shapes, strict=True)
    ]


def _load_constants(program_path: Path) -> dict[str, np.ndarray]:
    if not (path := program_path.with_name(CONSTANTS_FILE)).exists():
        return {}
    with np.load(path) as archive:
        return dict(archive)


def save_images(path: Path, images: np.ndarray, labels: np.ndarray, quality: int) -> None:
    """Write uint8 (N, H, W, C) as vertical strips: JPEG, or PNG for RGBA or `quality` 100."""
    is_lossless = quality == 100 or images.shape[-1] == 4
    options = {"format": "PNG"}
    if not is_lossless:
        options = {"format": "JPEG", "quality": quality, "subsampling": 0, "optimize": True}
    strips, strip_size = {}, MAX_STRIP_HEIGHT // images.shape[1]
    for start in range(0, len(images), strip_size):
        strip = images[start : start + strip_size].reshape(-1, *images.shape[2:])
        Image.fromarray(strip.squeeze()).save(buffer := io.BytesIO(), **options)
        strips[f"strip_{start:09}"] = np.frombuffer(buffer.getvalue(), np.uint8)
    np.savez(path, shape=images.shape, labels=labels.astype(np.int32), **strips)


def load_images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels that `save_images` wrote."""
    with np.load(path) as archive:
        names = sorted(name for name in archive if name.startswith("strip_"))
        strips = [np.asarray(Image.open(io.BytesIO(archive[name].tobytes()))) for name in names]
        return np.concatenate(strips).reshape(archive["shape"]), archive["labels"]

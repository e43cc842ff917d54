"""The `sample` command."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np

from ksd_tf.config.options import MAX_COUNT
from ksd_tf.config.options.sample import SampleOptions
from ksd_tf.data.arrays import save_npz
from ksd_tf.errors import SettingsError
from ksd_tf.files import atomic_write
from ksd_tf.image_grid import composite_alpha, encode_png, make_grid, to_pil_image, write_png
from ksd_tf.inference.selection import Selection, select_inputs
from ksd_tf.inference.video import VIDEO_FORMATS, write_video
from ksd_tf.outputs import create_output_directory, require_output_directory, require_output_file
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

if TYPE_CHECKING:
    from ksd_tf.inference.editor import LatentEditor
    from ksd_tf.inference.trained_model import TrainedModel

DEFAULT_PARENT = Path("samples")
GRID_SUFFIXES = (".png", ".jpg", ".jpeg")
FILE_SUFFIXES = (".npz", *GRID_SUFFIXES, *VIDEO_FORMATS)
JPEG_OPTIONS = {"quality": 95, "subsampling": 0}
MAX_GRID_PIXELS, MAX_SCALED_SIZE, MAX_KEYFRAME_COUNT = 2**28, 4096, 10_000
SINGLE_KEYFRAME_SECONDS = 4


class SampleResult(TypedDict):
    """The result of `sample`."""

    out: str
    """The file or directory that was written."""
    count: int
    """Number of images, or of a video's keyframes."""
    frames: int | None
    """Number of frames of a video, and otherwise None."""
    step: int
    """The training step of the generator."""
    generator: str
    """Which generator was used, as a phrase."""


@dataclass(frozen=True)
class SampleRequest:
    """Options that were checked against a run, with their defaults resolved."""

    options: SampleOptions
    selection: Selection
    path: Path
    output_type: Literal["directory", "array", "grid", "video"]
    scale: int
    fps: int = 0
    frame_count: int | None = None


def sample(run: str | Path, **options: Any) -> SampleResult:
    """Write images or a looping video from a run's generator.

    Args:
        run: The run directory.
        **options: The fields of `SampleOptions`. `seeds` and `mix_stages` may also be lists of
            integers, and `directions` a dict from index to offset.

    Returns:
        What was written.
    """
    sample_options, stored_run = SampleOptions.from_dict(options), Run.open(run)
    request = create_sample_request(stored_run, sample_options)
    load_tensorflow()
    from ksd_tf.inference.editor import LatentEditor
    from ksd_tf.inference.trained_model import TrainedModel

    model = TrainedModel(stored_run)
    editor = LatentEditor(model.sampler, len(stored_run.data.class_names))
    return write_samples(model, editor, request)


def create_sample_request(run: Run, options: SampleOptions) -> SampleRequest:
    """Check `options` and the output path, without loading TensorFlow."""
    path = Path(options.out or DEFAULT_PARENT / run.name).expanduser()
    suffix, inputs = _get_file_suffix(path, options.out), [*run.input_paths, options.latents]
    (require_output_file if suffix else require_output_directory)(path, inputs)
    selection = select_inputs(run, options, is_video=suffix in VIDEO_FORMATS)
    spec, scale = run.image_spec, options.scale or 1
    if scale * max(spec[:2]) > MAX_SCALED_SIZE:
        raise SettingsError(
            f"scale must be at most {MAX_SCALED_SIZE // max(spec[:2])} for this run, so that an "
            f"image is within {MAX_SCALED_SIZE} px; got {scale}."
        )
    if suffix in VIDEO_FORMATS:
        return _create_video_request(run, options, selection, path)
    if options.seconds or options.fps:
        raise SettingsError(
            f"seconds and fps require an out that ends in {', '.join(VIDEO_FORMATS)}; got {path}."
        )
    if suffix not in GRID_SUFFIXES:
        return SampleRequest(options, selection, path, "array" if suffix else "directory", scale)
    if len(selection) > (max_count := MAX_GRID_PIXELS // (spec.pixel_count * scale**2)):
        raise SettingsError(
            f"count must be at most {max_count:,} for one {suffix} file; got {len(selection):,}."
        )
    return SampleRequest(options, selection, path, "grid", scale)


def write_samples(
    model: TrainedModel, editor: LatentEditor, request: SampleRequest
) -> SampleResult:
    """Generate and write what `request` describes."""
    options, selection, path = request.options, request.selection, request.path
    editor.validate_edits(selection, options)
    if request.frame_count:
        frames = editor.iterate_frames(selection, options, request.frame_count)
        write_video(path, _scale_images(frames, request.scale), request.fps)
    else:
        _write_images(model.run, request, editor.iterate_images(selection, options))
    return SampleResult(
        out=str(path),
        count=len(selection),
        frames=request.frame_count,
        step=model.step,
        generator=model.describe(),
    )


def _get_file_suffix(path: Path, out: str | None) -> str:
    """Return the suffix of the file `path` in lower case, or "" if it names a directory."""
    suffix = path.suffix.lower()
    if not out or out.endswith(("/", "\\")) or path.is_dir():
        return ""
    if suffix in FILE_SUFFIXES:
        return suffix
    if suffix[1:].isalnum() and suffix[1:2].isalpha():  # but not a name such as truncation-0.7
        raise SettingsError(
            f"Cannot write {suffix} files. out must end in {', '.join(FILE_SUFFIXES)}, or name a "
            f"directory: {out}/"
        )
    return ""


def _create_video_request(
    run: Run, options: SampleOptions, selection: Selection, path: Path
) -> SampleRequest:
    video_format, keyframe_count = VIDEO_FORMATS[path.suffix.lower()], len(selection)
    fps = options.fps or video_format.default_fps
    if fps > video_format.max_fps:
        raise SettingsError(
            f"fps must be at most {video_format.max_fps} for {path.suffix}; got {fps}."
        )
    if keyframe_count > MAX_KEYFRAME_COUNT:
        raise SettingsError(
            f"A video has at most {MAX_KEYFRAME_COUNT:,} keyframes; got {keyframe_count:,}."
        )
    seconds = options.seconds or (keyframe_count if keyframe_count > 1 else SINGLE_KEYFRAME_SECONDS)
    if not keyframe_count <= seconds * fps + 0.5 <= MAX_COUNT + 0.5:
        raise SettingsError(
            f"seconds * fps must be from {keyframe_count:,} (the keyframes) to {MAX_COUNT:,} "
            f"frames; got {seconds:g} * {fps}."
        )
    scale = options.scale or math.ceil(video_format.min_default_size / max(run.image_spec[:2]))
    return SampleRequest(options, selection, path, "video", scale, fps, int(seconds * fps + 0.5))


def _write_images(run: Run, request: SampleRequest, chunks: Iterator[np.ndarray]) -> None:
    options, selection, path = request.options, request.selection, request.path
    images = _scale_images((image for chunk in chunks for image in chunk), request.scale)
    if request.output_type == "array":
        save_npz(
            path,
            len(selection),
            chunks if request.scale == 1 else (image[None] for image in images),
            seeds=selection.seeds,
            labels=selection.labels,
            class_names=run.data.class_names or None,
        )
    elif request.output_type == "grid":
        grid = make_grid(np.array(list(images)))
        if path.suffix.lower() == ".png":
            write_png(path, grid)
        else:
            with atomic_write(path) as file:
                to_pil_image(composite_alpha(grid)).save(file, "JPEG", **JPEG_OPTIONS)
    else:
        if not options.out:
            create_output_directory(DEFAULT_PARENT)
        create_output_directory(path, run.input_paths)
        for index, image in enumerate(images):
            image_path = path / _get_file_name(selection, index, bool(options.variation))
            image_path.unlink(missing_ok=True)  # so that a link to another file is not followed
            image_path.write_bytes(encode_png(image))


def _scale_images(images: Iterable[np.ndarray], scale: int) -> Iterator[np.ndarray]:
    for image in images:
        yield image if scale == 1 else image.repeat(scale, axis=1).repeat(scale, axis=0)


def _get_file_name(selection: Selection, index: int, is_variation: bool) -> str:
    if selection.seeds is not None:
        name = f"seed-{selection.seeds[index]:07d}"
    else:
        name = f"latent-{0 if is_variation else index:07d}"
    name += f"-variation-{index:07d}" if is_variation else ""
    name += "" if selection.labels is None else f"-class-{selection.labels[index]}"
    return f"{name}.png"

"""The summary of `data`."""

import math
from collections.abc import Iterator

from ksd_tf.cli.summaries.table import align_columns
from ksd_tf.config.defaults import Values
from ksd_tf.config.image_spec import MAX_SIZE, SIZE_MULTIPLE, ImageSpec

COLOR_MODES = {1: "grayscale", 3: "color", 4: "RGBA"}
MIN_ADVISED_CROP = 0.1


def summarize_data(result: Values) -> Iterator[str]:
    mode = COLOR_MODES[result["channels"]]
    yield f"{result['count']:,} {mode} images at {result['resolution']} px"
    yield from result["notes"]
    if result["cropped_fraction"]:
        yield _describe_cropping(result)
    yield (
        f"Duplicates: {result['duplicates']:,}; near-duplicates: {result['near_duplicates']:,}; "
        f"validation split: {result['held_out']:,}"
    )
    if classes := result["classes"]:
        yield f"{len(classes):,} classes, from {_escape(result['label_origin'] or 'its reader')}:"
        rows = [["", _escape(name), f"{count:,}"] for name, count in classes.items()]
        yield from align_columns(rows)
    else:
        yield f"No classes: {_escape(result['why_unlabelled'])}"
    yield f"Files skipped: {len(result['skipped']):,}"
    yield from (_escape(f"  {row['file']}: {row['reason']}") for row in result["skipped"])
    yield f"Preview: {result['preview']}"
    if result["out"]:
        yield f"Images: {result['out']}"


def _describe_cropping(result: Values) -> str:
    fraction, (width, height) = result["cropped_fraction"], result["source_size"]
    line = f"Cropping removes {fraction:.0%} of the area; a typical image is {width} x {height}"
    spec = ImageSpec.from_resolution(result["resolution"])
    # The supported size of about the same area whose aspect ratio is closest to the source's.
    sizes = range(SIZE_MULTIPLE, MAX_SIZE + 1, SIZE_MULTIPLE)
    candidates = [
        (round(abs(math.log(w * height / (h * width))), 2), abs(w * h - spec.pixel_count), w, h)
        for w in sizes
        for h in sizes
        if spec.pixel_count / 2 <= w * h <= spec.pixel_count * 1.5
    ]
    *_, best_width, best_height = min(candidates)
    if fraction < MIN_ADVISED_CROP or best_width * spec.height == best_height * spec.width:
        return line
    resolution = ImageSpec(best_height, best_width, spec.channels).resolution
    return f"{line} (--resolution {resolution} fits that, and --resize-mode pad keeps everything)"


def _escape(text: str) -> str:
    """Return `text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

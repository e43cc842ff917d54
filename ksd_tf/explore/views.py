"""Render the results of `Explorer` calls as HTML fragments, in which all text is escaped."""

import math
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from ksd_tf.commands.explorer import Explorer
from ksd_tf.commands.project import PROJECTION_NAME
from ksd_tf.config.defaults import Values
from ksd_tf.errors import UserError
from ksd_tf.image_grid import encode_png, make_grid, make_pair_grid
from ksd_tf.reports.pages import render_template


def render_fragment(name: str, **values: Any) -> str:
    """Render the block `name` of the template explore.html."""
    return render_template("explore.html", fragment=name, **values)


def render_errors[**P](render: Callable[P, str]) -> Callable[P, str]:
    """Make `render` return the message of a `UserError` in place of its fragment."""

    @wraps(render)
    def render_or_report(*args: P.args, **kwargs: P.kwargs) -> str:
        try:
            return render(*args, **kwargs)
        except (UserError, OSError) as error:
            return render_fragment("error", message=str(error))

    return render_or_report


@render_errors
def render_header(explorer: Explorer) -> str:
    return render_fragment("header", run=explorer.run, generator=explorer.model.describe())


@render_errors
def render_images(explorer: Explorer, options: Values) -> str:
    """Render a grid, its download link and its command. Consecutive seeds become buttons."""
    images = explorer.generate_images(**options)
    seeds = range(options["seed"], options["seed"] + len(images)) if "seed" in options else ()
    return render_fragment(
        "images",
        png=encode_png(make_grid(images)),
        column_count=math.ceil(math.sqrt(len(images))),
        seeds=seeds,
        command=_format_command(explorer, options, "image.png"),
    )


@render_errors
def render_nearest(explorer: Explorer, options: Values) -> str:
    images = explorer.generate_images(**options)
    pairs = make_pair_grid(images, explorer.find_nearest_images(images))
    return render_fragment("nearest", png=encode_png(pairs))


@render_errors
def render_video(explorer: Explorer, options: Values) -> str:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "video.mp4")
        explorer.sample(**options, out=path)
        command = _format_command(explorer, options, path.name)
        return render_fragment("video", mp4=path.read_bytes(), command=command)


def render_projection(
    explorer: Explorer, upload: Path, label: str | None, directory: Path
) -> tuple[str, str | None]:
    """Project and delete the file `upload`. Returns the fragment, and the latents file or None."""
    try:
        result = explorer.project(upload, label=label, out=tempfile.mkdtemp(dir=directory))
    except (UserError, OSError) as error:
        return render_fragment("error", message=str(error).replace(str(upload), upload.name)), None
    finally:
        upload.unlink(missing_ok=True)
    fragment = render_fragment(
        "projection",
        png=Path(result["comparison"]).read_bytes(),
        npz=Path(result["projection"]).read_bytes(),
        mean_error=result["mean_error"],
        command=_format_command(explorer, {"latents": PROJECTION_NAME}, "image.png"),
    )
    return fragment, result["projection"]


@render_errors
def render_training(explorer: Explorer) -> str:
    return render_fragment("training", status=explorer.get_training_status())


def _format_command(explorer: Explorer, options: Values, out: str) -> str:
    """Return the command, for the latents file under the name that its download has."""
    latents = {"latents": PROJECTION_NAME} if options.get("latents") else {}
    return explorer.format_command(**options | latents, out=out)

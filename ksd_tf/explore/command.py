"""The `explore` command."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

from ksd_tf.config.options.explore import ExploreOptions
from ksd_tf.errors import UserError
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

LOOPBACK = "127.0.0.1"


class ExploreResult(TypedDict):
    """The result of `explore_run`."""

    url: str
    """The address at which the page was served."""


def explore_run(run: str | Path, **options: Any) -> ExploreResult:
    """Print the address of a local page for exploring a run, and serve it until Ctrl-C.

    Args:
        run: The run directory. The run may still be training.
        **options: The fields of `ExploreOptions`.

    Returns:
        The page's address, once the server has stopped.
    """
    explore_options = ExploreOptions.from_dict(options)
    Run.open(run)
    if not find_spec("gradio"):
        raise UserError("explore needs Gradio. Install the extra: pip install '.[explore]'")
    try:
        listener = socket.create_server((LOOPBACK, explore_options.port or 0))
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {explore_options.port}: {os.strerror(error.errno or 0)}. "
            "Choose another --port, or omit it."
        ) from None
    url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/"
    with listener, _create_private_directory() as directory:
        load_tensorflow()
        from ksd_tf.commands.explorer import Explorer
        from ksd_tf.explore import page, server

        blocks = page.create_page(Explorer(run, explore_options.train), directory)
        message = f"Exploring {run} at {url} (Ctrl-C stops it)"
        server.serve_page(blocks, listener, lambda: print(message, flush=True))
    return ExploreResult(url=url)


@contextmanager
def _create_private_directory() -> Iterator[Path]:
    """Yield a temporary directory that Gradio uses for uploads, in place of its shared one."""
    with tempfile.TemporaryDirectory(prefix="ksd-tf-", ignore_cleanup_errors=True) as directory:
        previous = os.environ.get("GRADIO_TEMP_DIR")
        os.environ["GRADIO_TEMP_DIR"] = directory
        try:
            yield Path(directory)
        finally:
            del os.environ["GRADIO_TEMP_DIR"]
            os.environ.update({"GRADIO_TEMP_DIR": previous} if previous else {})

"""Render the templates. Every value is escaped for the format that it goes into."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ksd_tf.files import atomic_write
from ksd_tf.progress import format_duration
from ksd_tf.reports import figures, text

ESCAPE_FUNCTIONS = {".md": text.escape_markdown, ".tex": text.escape_latex}


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` of `reports/templates` with `values`."""
    return _get_environment(Path(template).suffix).get_template(template).render(**values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Write the result of `render_template` to `path` atomically, in UTF-8."""
    content = render_template(template, **values)
    with atomic_write(path) as file:
        file.write(content.encode(errors="backslashreplace"))


@cache
def _get_environment(suffix: str) -> Environment:
    environment = Environment(
        loader=PackageLoader("ksd_tf.reports"),
        autoescape=suffix == ".html",
        finalize=ESCAPE_FUNCTIONS.get(suffix),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    filters = (
        format_duration,
        text.format_data_uri,
        text.format_metric_table,
        text.format_number,
        text.format_protocol,
        figures.plot_lpips,
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["format_count"] = "{:,}".format
    return environment

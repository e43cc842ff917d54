"""Summaries of the serving commands."""

from collections.abc import Iterator

from ksd_tf.config.defaults import Values


def summarize_export(result: Values) -> Iterator[str]:
    yield f"Exported {result['generator']} to {result['export']}"
    if (error := result["export_error"])["max"] > 1:
        yield (
            f"It differs from `sample` by {error['mean']:.2g} gray levels on average, and by at "
            f"most {error['max']}, over {error['count']} images."
        )


def summarize_sample(result: Values) -> Iterator[str]:
    content = f"{result['frames']:,} frames" if result["frames"] else f"{result['count']:,} samples"
    yield f"Wrote {content} of {result['generator']} to {result['out']}"


def summarize_project(result: Values) -> Iterator[str]:
    yield (
        f"Projected {result['count']:,} images into {result['generator']}, with a mean error of "
        f"{result['mean_error']:.1f} gray levels."
    )
    yield f"Comparison: {result['comparison']}"
    yield f"Latents, for `sample --latents`: {result['projection']}"


def summarize_explore(result: Values) -> Iterator[str]:
    yield f"Stopped serving {result['url']}"

"""Charts as PNG bytes. Users' text is never drawn into them: pages show it beside them, as text."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Rows = Sequence[Mapping[str, float]]
# Matplotlib's "tab10", spelled out because importing Matplotlib takes longer than a cached report.
PALETTE = (
    "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd",
    "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf",
)  # fmt: skip
SMOOTHING_WINDOW, MAX_MARKER_COUNT = 10, 30
CURVE_LABELS = {
    "frechet": "Fréchet distance",
    "gap": "overfitting score",
    "augmentation": "augmentation probability",
    "discriminator_loss": "discriminator loss",
    "generator_loss": "generator loss",
}


class Figure(NamedTuple):
    """A chart or an image grid, with the (class index, color) pairs of its legend."""

    caption: str
    png: bytes
    legend: Sequence[tuple[int, str]] = ()


def plot_training_curves(losses: Rows, scores: Rows) -> list[Figure]:
    """Plot the rows of a `TrainingHistory`. Charts with no rows are left out."""
    charts = []
    for caption, rows, keys in (
        ("Fréchet distance between samples and training images, in builtin features. Lower is "
         "better.", scores, ["frechet"]),
        ("How differently the discriminator rates training and validation images (0 is no "
         "overfitting), and the probability of any augmentation.", scores, ["gap", "augmentation"]),
        ("Losses, smoothed. They do not measure sample quality.", losses,
         ["discriminator_loss", "generator_loss"]),
    ):  # fmt: skip
        if not (present_keys := [key for key in keys if any(key in row for row in rows)]):
            continue
        with _create_axes(content := io.BytesIO(), "step") as axes:
            from matplotlib.ticker import EngFormatter, MaxNLocator

            for key in present_keys:
                points = np.array([(row["step"], row[key]) for row in rows if key in row], float)
                is_smoothed = rows is losses and len(points) > 5 * SMOOTHING_WINDOW
                window = np.ones(SMOOTHING_WINDOW if is_smoothed else 1)
                x, y = (np.convolve(values, window / len(window), "valid") for values in points.T)
                axes.plot(x, y, "-" if len(x) > MAX_MARKER_COUNT else ".-", label=CURVE_LABELS[key])
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            if rows is scores:  # from zero, so that noise does not look like a trend
                axes.update_datalim([(0, 0), (0, 1 if "gap" in keys else 0)])
        charts.append(Figure(caption, content.getvalue()))
    return charts


def plot_outputs(real: np.ndarray, fake: np.ndarray) -> Figure:
    """Plot a discriminator's outputs (N, d) for real and for fake images."""
    points, *axis_labels = _project_to_plane(np.concat([real, fake]))
    with _create_axes(content := io.BytesIO(), *axis_labels) as axes:
        for label, part in (("real", points[: len(real)]), ("fake", points[len(real) :])):
            _plot_points(axes, part, alpha=0.6, label=label)
    return Figure("The last discriminator's outputs for real and fake images.", content.getvalue())


def plot_outputs_by_class(outputs: np.ndarray, labels: np.ndarray) -> Figure:
    """Plot a discriminator's `outputs` (N, d), with a color for each of the largest classes."""
    points, *axis_labels = _project_to_plane(outputs)
    classes, counts = np.unique(labels, return_counts=True)
    largest_classes = np.sort(classes[np.argsort(-counts, kind="stable")[: len(PALETTE)]])
    legend = list(zip(largest_classes.tolist(), PALETTE, strict=False))
    with _create_axes(content := io.BytesIO(), *axis_labels) as axes:
        _plot_points(axes, points[~np.isin(labels, largest_classes)], color="#ddd")
        for label, color in legend:
            _plot_points(axes, points[labels == label], color=color)
    return Figure("Its outputs for real images, colored by class.", content.getvalue(), legend)


def plot_lpips(lpips: Mapping[str, Any]) -> Figure:
    """Plot the `lpips` entry of an evaluation as boxes."""
    boxes = {}
    for source in ("real", "fake"):
        boxes[f"{source},\nany pair"] = lpips[source]["pairs"]
        if means := [np.mean(pairs) for pairs in lpips[source]["by_class"] if pairs]:
            boxes[f"{source},\nby class"] = means
    with _create_axes(content := io.BytesIO(), y_label="LPIPS") as axes:
        axes.boxplot(list(boxes.values()), tick_labels=list(boxes))
    caption = "LPIPS between random pairs, and its mean within each class. Higher is more diverse."
    return Figure(caption, content.getvalue())


def plot_score_against(
    setting: str, values: Sequence[Any], scores: Sequence[float], log: bool
) -> Figure:
    """Plot the trials' `scores` against their `values` of `setting`, on a log axis if `log`."""
    with _create_axes(content := io.BytesIO(), setting, "Fréchet distance") as axes:
        axes.scatter(values, scores)
        if log:
            _set_log_scale(axes, "x")
    return Figure(f"Score against {setting}. Lower is better.", content.getvalue())


def plot_score_curves(runs: Mapping[str, Sequence[Rows]], x: str = "seconds") -> Figure:
    """Plot scores against the key `x`: one color for each name, and one line for each run."""
    with _create_axes(content := io.BytesIO(), x, "Fréchet distance") as axes:
        for (name, curves), color in zip(runs.items(), cycle(PALETTE)):
            for index, rows in enumerate(curves):
                points = [[row[key] for row in rows] for key in (x, "frechet")]
                label = None if index else name.replace("$", r"\$")
                axes.plot(*points, ".-", color=color, label=label, linewidth=1)
        _set_log_scale(axes, "y")
    return Figure("Each run's score during training, in builtin features.", content.getvalue())


@contextmanager
def _create_axes(content: io.BytesIO, x_label: str = "", y_label: str = "") -> Iterator[Axes]:
    """Yield new axes, then write their figure to `content` as PNG."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(4.2, 3))  # narrow, to stay readable on a phone
    axes = figure.add_axes((0.17, 0.16, 0.8, 0.81), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(content, format="png", dpi=150, metadata={"Software": None})


def _set_log_scale(axes: Axes, axis_name: str) -> None:
    from matplotlib.ticker import LogFormatter

    axes.set(**{f"{axis_name}scale": "log"})
    axis = getattr(axes, f"{axis_name}axis")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(1.2, 0.5)))


def _project_to_plane(outputs: np.ndarray) -> tuple[np.ndarray, str, str]:
    """Return two principal components, or a scalar output with jitter, and the axis labels."""
    if min(outputs.shape) == 1:
        jitter = np.random.RandomState(0).rand(len(outputs), 1)
        return np.hstack([outputs[:, :1], jitter]), "output", "random jitter"
    directions = np.linalg.svd(outputs - outputs.mean(axis=0), full_matrices=False)[2][:2]
    return outputs @ directions.T, "first component", "second component"


def _plot_points(axes: Axes, points: np.ndarray, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], s=8, linewidths=0, **style)

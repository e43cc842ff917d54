"""The `compare` command."""

import csv
import io
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ksd_tf.commands.ranking import CandidateResults, format_ranking_table, summarize_candidates
from ksd_tf.commands.study import Study, parse_study_request
from ksd_tf.commands.trials import export_best, read_previews, run_candidates
from ksd_tf.config import resolve
from ksd_tf.config.defaults import Values
from ksd_tf.config.options.studies import CompareOptions
from ksd_tf.files import atomic_write
from ksd_tf.reports.text import escape_csv_formula
from ksd_tf.runs.run import lock_directory

DEFAULT_SCORE_EVERY = 1000  # the same steps for every loss, whatever its batch size


class CompareResult(TypedDict):
    """The result of `compare`."""

    out: str
    """The study directory."""
    losses: list[Values]
    """For each loss, best first: `name`, the counts of `runs` and of `diverged` runs, and each
    metric's mean over seeds, with the half width of its 95% interval as `<metric>_interval`."""
    winner: str | None
    """The loss that is significantly better than every other, if there is one."""
    verdict: str
    """The outcome, as a sentence."""
    table: list[list[str]]
    """A header and one row of text for each loss."""
    protocol: Values
    """How the runs were scored, as in `evaluate`."""
    report: str
    """The study's HTML report."""
    export: NotRequired[str]
    """With `export_dir`: the SavedModel version of the best loss's first seed."""
    exported_step: NotRequired[int]
    """The step of the exported generator."""
    generator: NotRequired[str]
    """Which generator was exported, as a phrase."""


def compare(config: str | Path | None = None, **values: Any) -> CompareResult:
    """Train each loss on each seed at one budget, and rank the losses.

    Args:
        config: A YAML file of values, which `values` override.
        **values: Fields of `CompareOptions` and of `Settings`. The budget is for each run.

    Returns:
        What `ksd-tf compare --json` prints.
    """
    request = parse_study_request(
        "compare", CompareOptions, resolve.merge_overrides(values, config)
    )
    options = request.options
    overrides: Values = {"score_every": DEFAULT_SCORE_EVERY} | request.overrides
    losses, seeds = list(dict.fromkeys(options.losses)), options.get_seeds(overrides.pop("seed", 0))
    if (loss := overrides.pop("loss", None)) and "losses" not in options.model_fields_set:
        losses = [loss]
    for loss in losses:
        resolve.resolve_static_settings(overrides | {"loss": loss})
    request = replace(request, overrides=overrides)
    study = Study(request, request.get_directory({}), losses[0])
    from ksd_tf.training.executor import reuse_compiled_steps

    with lock_directory(study.directory), reuse_compiled_steps():
        study.register({})
        ranked = run_candidates(study, {loss: {"loss": loss} for loss in losses}, seeds)
        return _write_results(study, ranked)


def _write_results(study: Study, ranked: list[CandidateResults]) -> CompareResult:
    from ksd_tf.reports import figures, pages

    summaries = summarize_candidates(ranked)
    winner, verdict = select_winner(ranked)
    protocol = study.evaluator.get_protocol(study.sample_count)
    page: Values = {
        "table": format_ranking_table(summaries),
        "verdict": verdict,
        "protocol": protocol,
    }
    for name in ("table.md", "table.tex"):
        pages.write_page(study.directory / name, name, **page)
    _write_csv(study.directory / "table.csv", [summary | protocol for summary in summaries])
    curves = {c.name: [result["curve"] for result in c.results] for c in ranked}
    pages.write_page(
        report := study.directory / "report.html",
        "study.html",
        title=f"Losses on {study.dataset_label}",
        charts=[figures.plot_score_curves(curves, x_key) for x_key in ("seconds", "step")],
        samples=read_previews(study, ranked),
        trials=None,
        **page,
    )
    result = page | {"out": str(study.directory), "losses": summaries, "winner": winner}
    return cast(CompareResult, result | export_best(study, ranked[0]) | {"report": str(report)})


def select_winner(ranked: list[CandidateResults]) -> tuple[str | None, str]:
    """Return the name of the first candidate if it beats all others, else None, and a verdict."""
    best, *others = ranked
    if not others:
        return None, "No winner: only one loss was run."
    if not best.get_values():
        return None, "No winner: every run diverged."
    if ties := [c.name for c in others if not best.is_significantly_better(c, len(ranked))]:
        return None, f"No winner: these seeds do not separate {best.name} from {', '.join(ties)}."
    return best.name, f"{best.name} has the lowest Fréchet distance, by more than the seeds vary."


def _write_csv(path: Path, rows: list[Values]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerows([rows[0], *(map(escape_csv_formula, row.values()) for row in rows)])
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))

"""The `tune` command."""

import io
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ruamel.yaml import YAML

from ksd_tf.commands.ranking import CandidateResults, format_ranking_table, summarize_candidates
from ksd_tf.commands.study import Study, parse_study_request
from ksd_tf.commands.trials import export_best, read_previews, run_candidates
from ksd_tf.config import resolve
from ksd_tf.config.defaults import Values
from ksd_tf.config.options.studies import TuneOptions
from ksd_tf.errors import DivergedError, RunError
from ksd_tf.files import atomic_write
from ksd_tf.outputs import STUDY_RECORD, has_record, require_output_file
from ksd_tf.reports.text import format_number
from ksd_tf.runs.run import lock_directory
from ksd_tf.tuning.remote import get_tuner_id, wait_for_chief
from ksd_tf.tuning.space import Range, Space, build_space

DEFAULT_BUDGET_FRACTION = 1 / 6


class TuneResult(TypedDict):
    """The result of `tune`. A worker of a shared search returns only `out` and `worker`."""

    out: str
    """The study directory."""
    config: NotRequired[str]
    """The file `best.yaml`, for `train --config`."""
    best: NotRequired[Values]
    """The settings in that file."""
    beats_defaults: NotRequired[bool]
    """Whether those settings are significantly better than the defaults."""
    verdict: NotRequired[str]
    """The outcome, as a sentence."""
    finalists: NotRequired[list[Values]]
    """The finalists and the defaults on new seeds, best first, as in `compare`'s `losses`."""
    table: NotRequired[list[list[str]]]
    """A header and one row of text for each of `finalists`."""
    trials: NotRequired[list[Values]]
    """Each trial's `run`, `settings`, `share` of the budget, `frechet` and `diverged`."""
    protocol: NotRequired[Values]
    """How the runs were scored, as in `evaluate`."""
    report: NotRequired[str]
    """The study's HTML report."""
    export: NotRequired[str]
    """With `export_dir`: the SavedModel version of the winner's first seed."""
    exported_step: NotRequired[int]
    """The step of the exported generator."""
    generator: NotRequired[str]
    """Which generator was exported, as a phrase."""
    worker: NotRequired[str]
    """A worker's `KERASTUNER_TUNER_ID`."""


def tune(config: str | Path | None = None, **values: Any) -> TuneResult:
    """Search for settings, and test the best ones against the defaults on new seeds.

    Args:
        config: A YAML file of values, which `values` override.
        **values: Fields of `TuneOptions` and of `Settings`, and `space`, which maps settings to
            `{"min": ..., "max": ...}` or to lists of values. The budget is for each trial.

    Returns:
        What `ksd-tf tune --json` prints.
    """
    values = resolve.merge_overrides(values, config)
    requested_space = values.pop("space", {})
    request = parse_study_request("tune", TuneOptions, values)
    options, static = request.options, resolve.resolve_static_settings(request.overrides)
    if static.seed in (seeds := options.get_seeds(static.seed + 1)):
        raise RunError(f"Finalists need new seeds, and the search itself uses seed {static.seed}.")
    identity: Values = {"method": options.method}
    static_space = build_space(requested_space, request.overrides, static)
    directory = request.get_directory(identity | static_space.get_identity())
    if is_worker := "chief" not in get_tuner_id():
        wait_for_chief()
        if not has_record(directory, STUDY_RECORD):
            raise RunError(f"Workers must share the chief's directory: {directory}")

    study = Study(request, directory, default_budget_fraction=DEFAULT_BUDGET_FRACTION)
    require_output_file(directory / "best.yaml", [config])
    # Only now is the architecture known, and it may add dimensions.
    space = build_space(requested_space, request.overrides, study.defaults)
    from ksd_tf.commands.search import Search
    from ksd_tf.training.executor import reuse_compiled_steps

    if is_worker:
        study.register(identity | space.get_identity())
        with reuse_compiled_steps():
            Search(study, space, options).run_worker()
        return TuneResult(out=str(directory), worker=get_tuner_id())
    with lock_directory(directory), reuse_compiled_steps():
        study.register(identity | space.get_identity())
        trials = Search(study, space, options).run_chief()
        trials.sort(key=lambda trial: (trial["diverged"], -trial["share"], trial["frechet"] or 0))
        return _evaluate_finalists(study, space, trials, options.finalists, seeds)


def _evaluate_finalists(
    study: Study, space: Space, trials: list[Values], finalist_count: int, seeds: list[int]
) -> TuneResult:
    """Run the best of the sorted `trials` and the defaults on `seeds`, and write the results."""
    proposals = {t["run"]: t["settings"] for t in trials if t["settings"] and not t["diverged"]}
    finalists: dict[str, Values] = dict(list(proposals.items())[:finalist_count]) | {"defaults": {}}
    ranked = run_candidates(study, finalists, seeds)
    best, defaults = ranked[0], next(c for c in ranked if c.name == "defaults")
    if not best.get_values():
        raise DivergedError(
            "Every finalist diverged or stalled. Try lower learning rates, in another --out."
        )
    beats_defaults = best is not defaults and best.is_significantly_better(defaults, len(ranked))
    if best is defaults:
        verdict = "The defaults did best on the new seeds."
    else:
        margin = "by more than the noise" if beats_defaults else "but by no more than the noise"
        verdict = f"{best.name} did better than the defaults on the new seeds, {margin}."

    summaries, config_path = summarize_candidates(ranked), study.directory / "best.yaml"
    page: Values = {
        "table": format_ranking_table(summaries),
        "verdict": verdict,
        "protocol": study.evaluator.get_protocol(study.sample_count),
    }
    trial_keys = ("run", "settings", "share", "frechet", "diverged")
    result = page | {
        "out": str(study.directory),
        "config": str(config_path),
        "best": _write_config(study, finalists[best.name], config_path),
        "beats_defaults": beats_defaults,
        "finalists": summaries,
        "trials": [{key: trial[key] for key in trial_keys} for trial in trials],
        "report": str(_write_report(study, space, trials, ranked, page)),
    }
    return cast(TuneResult, result | export_best(study, best))


def _write_config(study: Study, varied: Values, path: Path) -> Values:
    """Write and return all of a trial's training settings, leaving no automatic choice."""
    settings = study.plan_trial("-", varied).run.settings
    values = resolve.select_training_settings(
        settings.model_dump(exclude={"seed"}, exclude_none=True)
    )
    YAML(typ="rt").dump(dict(sorted(values.items())), content := io.BytesIO())
    with atomic_write(path) as file:
        file.write(content.getvalue())
    return values


def _write_report(
    study: Study, space: Space, trials: list[Values], ranked: list[CandidateResults], page: Values
) -> Path:
    from ksd_tf.reports import figures, pages

    defaults = study.defaults.model_dump(include=set(space.dimensions))
    rows = [["Trial", "Fréchet distance", "Budget", *space.dimensions]]
    for trial in trials:
        score = "diverged" if trial["diverged"] else format_number(trial["frechet"])
        values = ((defaults | trial["settings"])[name] for name in space.dimensions)
        rows.append([trial["run"], score, f"{trial['share']:.0%}", *values])
    full_trials = [trial for trial in trials if trial["share"] == 1 and not trial["diverged"]]
    charts = [
        figures.plot_score_against(
            name,
            [(defaults | trial["settings"])[name] for trial in full_trials],
            [trial["frechet"] for trial in full_trials],
            log=isinstance(dimension, Range) and dimension.log,
        )
        for name, dimension in space.dimensions.items()
    ]
    pages.write_page(
        path := study.directory / "report.html",
        "study.html",
        title=f"Search for {study.defaults.loss} on {study.dataset_label}",
        charts=charts,
        samples=read_previews(study, ranked),
        trials=rows,
        **page,
    )
    return path

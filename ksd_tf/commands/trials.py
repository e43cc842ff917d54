"""Train and score the runs of a study, each once."""

import gc
import logging
from collections.abc import Sequence

from ksd_tf.commands.export_run import export_run
from ksd_tf.commands.ranking import CandidateResults
from ksd_tf.commands.study import Study, scale_budget
from ksd_tf.commands.train import run_training
from ksd_tf.config.defaults import Values
from ksd_tf.errors import DivergedError
from ksd_tf.files import compute_short_hash, write_json
from ksd_tf.reports.text import format_number
from ksd_tf.runs.format import FORMAT_VERSION, read_record
from ksd_tf.runs.run import Run, lock_directory

log = logging.getLogger(__name__)


def run_trial(study: Study, name: str, settings: Values, budget_fraction: float = 1.0) -> Values:
    """Return the stored result of a run, after training and scoring it if there is none.

    Args:
        study: A registered study.
        name: The run's name. A run that exists continues from its checkpoint.
        settings: The settings in which it differs from the study's.
        budget_fraction: Its fraction of the study's budget.

    Returns:
        `run`, `settings`, `share` (the budget fraction), `diverged` and `curve`. Unless it
        diverged, also its metrics, `steps` and `seconds`.
    """
    budget = scale_budget(study.budget, budget_fraction)
    path = study.directory / "results" / f"{name}-{compute_short_hash(budget, 8)}.json"
    if path.exists():
        return read_record(path)
    result: Values = {"format_version": FORMAT_VERSION, "run": name, "settings": settings}
    with lock_directory(study.get_run_directory(name)):
        result |= {"share": budget_fraction} | _train_and_score(study, name, settings | budget)
        write_json(path, result)
    outcome = "diverged" if result["diverged"] else format_number(result["frechet"])
    description = ", ".join(f"{key} {value}" for key, value in settings.items())
    log.info(f"{name}: {outcome}{description and f' ({description})'}")
    return result


def run_candidates(
    study: Study, settings_by_name: dict[str, Values], seeds: Sequence[int]
) -> list[CandidateResults]:
    """Run each candidate's settings on each of `seeds`, and return the candidates, best first."""
    candidates = [CandidateResults(name, []) for name in settings_by_name]
    # Seeds on the outside, so that a drift in the machine's speed affects every candidate alike.
    for seed in seeds:
        for candidate in candidates:
            settings = settings_by_name[candidate.name] | {"seed": seed}
            candidate.results.append(run_trial(study, f"{candidate.name}-seed-{seed}", settings))
    return sorted(candidates, key=lambda candidate: candidate.rank)


def export_best(study: Study, best: CandidateResults) -> Values:
    """If `export_dir` is set, export the first run of `best` that did not diverge."""
    names = [result["run"] for result in best.results if not result["diverged"]]
    if not (names and study.defaults.export_dir):
        return {}
    directory = study.get_run_directory(names[0])
    return dict(export_run(directory, export_dir=study.defaults.export_dir))


def read_previews(study: Study, candidates: Sequence[CandidateResults]) -> list[tuple[str, bytes]]:
    """Return the name and last preview PNG of each candidate whose first run did not diverge."""
    previews = []
    for candidate in candidates:
        first = candidate.results[0]
        paths = sorted(study.get_run_directory(first["run"]).glob("previews/step-*.png"))
        if paths and not first["diverged"]:
            previews.append((candidate.name, paths[-1].read_bytes()))
    return previews


def _train_and_score(study: Study, name: str, settings: Values) -> Values:
    plan = study.plan_trial(name, settings)
    import keras

    from ksd_tf.inference.trained_model import TrainedModel

    try:
        history = run_training(plan, logging.DEBUG)
        samples = TrainedModel(Run.open(plan.run.directory)).samples(study.sample_count)
        metrics = study.evaluator.compute_metrics(samples)
    except DivergedError:
        return {"diverged": True, "frechet": None, "curve": []}
    finally:
        keras.backend.clear_session()
        gc.collect()
    costs = {"steps": history.step, "seconds": history.seconds}
    return {"diverged": False, "curve": history.curve()} | metrics | costs

"""Rank a study's candidates by their results over seeds, and tabulate them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ksd_tf.config.defaults import Values
from ksd_tf.metrics.significance import compute_confidence_interval, is_significantly_lower
from ksd_tf.reports.text import format_number

BASE_KEYS = ("frechet", "precision", "recall", "coverage", "steps", "seconds")
OPTIONAL_KEYS = ("kid", "density", "fid", "inception_score", "classifier_score")
COLUMN_NAMES = {
    "frechet": "Fréchet distance",
    "fid": "FID",
    "inception_score": "Inception Score",
    "classifier_score": "Classifier score",
    "precision": "Precision",
    "recall": "Recall",
    "coverage": "Coverage",
}


@dataclass(frozen=True)
class CandidateResults:
    """The results of one set of settings, one for each seed, as `run_trial` returns them."""

    name: str
    results: list[Values]

    def get_values(self, key: str = "frechet") -> list[float]:
        """Return `key` of each run that did not diverge."""
        return [result[key] for result in self.results if not result["diverged"]]

    @property
    def diverged_count(self) -> int:
        return sum(result["diverged"] for result in self.results)

    @property
    def rank(self) -> tuple[int, float]:
        """A sort key: fewer diverged runs first, and then the lower mean Fréchet distance."""
        return self.diverged_count, compute_confidence_interval(self.get_values())[0] or 0.0

    def is_significantly_better(self, other: CandidateResults, candidate_count: int) -> bool:
        """Return whether no run diverged, and the Fréchet distance is significantly lower."""
        return not self.diverged_count and is_significantly_lower(
            self.get_values(), other.get_values(), candidate_count
        )


def summarize_candidates(candidates: Sequence[CandidateResults]) -> list[Values]:
    """Return each candidate's means, with their 95% half widths as `<metric>_interval`."""
    scored = [result for c in candidates for result in c.results if not result["diverged"]]
    optional_keys = [k for k in OPTIONAL_KEYS if scored and all(k in result for result in scored)]
    rows = []
    for candidate in candidates:
        row: Values = {
            "name": candidate.name,
            "runs": len(candidate.results),
            "diverged": candidate.diverged_count,
        }
        for key in (*BASE_KEYS, *optional_keys):
            row[key], row[f"{key}_interval"] = compute_confidence_interval(
                candidate.get_values(key)
            )
        rows.append(row)
    return rows


def format_ranking_table(summaries: Sequence[Values]) -> list[list[str]]:
    """Return a header and a row of text for each row of `summarize_candidates`."""
    keys = [key for key in COLUMN_NAMES if key in summaries[0]]
    if "fid" in keys:
        keys.remove("frechet")
    table = [["", *(COLUMN_NAMES[key] for key in keys), "Steps", "Seconds", "Diverged"]]
    for row in summaries:
        means = [format_number(row[key], row[f"{key}_interval"]) for key in keys]
        costs = ["-" if row[key] is None else f"{row[key]:,.0f}" for key in ("steps", "seconds")]
        table.append([row["name"], *means, *costs, f"{row['diverged']} of {row['runs']}"])
    return table

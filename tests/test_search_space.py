"""Search spaces, the ranking of candidates, and the default directories of studies."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ksd_tf
from ksd_tf.commands.compare import select_winner
from ksd_tf.commands.ranking import CandidateResults, format_ranking_table, summarize_candidates
from ksd_tf.config import resolve
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.config.settings import Settings
from ksd_tf.errors import SettingsError
from ksd_tf.tuning.space import Range, build_space

all_positions = st.fixed_dictionaries(
    dict.fromkeys(["sigma", "b_l", "b_u", "outputs"], st.floats(0, 1))
)


@pytest.mark.parametrize(
    ("requested", "overrides"),
    [
        ({"outputs": {"min": 2, "max": 64}}, {}),
        ({"b_l": {"min": 0, "max": 9}, "b_u": [0.5, 3]}, {}),
        ({"b_l": [0.1, 7.9, 50]}, {}),
        ({}, {"b_u": 0.6}),
        ({}, {"b_l": 1.9}),
    ],
)
@given(all_positions)
def test_every_proposal_is_valid(requested, overrides, positions):
    proposal = build_space(requested, overrides, Settings(**overrides)).get_settings(positions)
    settings = resolve.resolve_static_settings(overrides | proposal)
    assert settings.b_l < settings.b_u and not proposal.keys() & overrides.keys()


def test_ranges_interpolate_linearly_or_logarithmically():
    assert Range(1.0, 100.0, True).get_value(0.5) == 10
    assert Range(1.0, 100.0, False).get_value(0.5) == 50.5
    assert Range(2, 64, True).get_value(0.5) == 11


def test_settings_that_the_loss_ignores_are_not_searched():
    assert list(build_space({"b_l": [1]}, {}, Settings(loss="mmd")).dimensions) == ["sigma"]
    with pytest.raises(SettingsError, match="Nothing is left"):
        build_space({}, {}, Settings(loss="hinge"))
    with pytest.raises(SettingsError, match="Did you mean 'sigma'"):
        build_space({"sgima": [1]}, {}, Settings())


@pytest.mark.parametrize("name", list(PreprocessingConfig.model_fields))
def test_preprocessing_settings_are_not_searchable(name):
    with pytest.raises(SettingsError, match=f"Unknown searchable setting '{name}'"):
        build_space({name: [1]}, {}, Settings())


def test_registered_losses_and_architectures_define_the_space(unload_plugins):
    ksd_tf.register_loss("custom", "unused:factory", search_space={"gain": [1, 2], "sigma": [3]})
    ksd_tf.register_architecture("custom", "unused:g", "unused:d", search_space={"width": [4, 8]})
    space = build_space({"sigma": [5]}, {}, Settings(loss="custom", architecture="custom"))
    assert space.dimensions == {"gain": [1, 2], "sigma": [5], "width": [4, 8]}


def make_candidate(name, *distances, **metrics):
    other = dict.fromkeys(["precision", "recall", "coverage", "steps", "seconds"], 1) | metrics
    return CandidateResults(
        name, [other | {"frechet": d, "diverged": d is None} for d in distances]
    )


def test_winner_requires_significant_difference_from_every_other_candidate():
    best, close = make_candidate("best", 1.0, 1.1, 0.9), make_candidate("close", 1.2, 1.7, 0.7)
    worse = make_candidate("worse", 2.0, 2.1, 1.9)
    assert select_winner([best, worse])[0] == "best"
    assert select_winner([best, close, worse]) == (
        None,
        "No winner: these seeds do not separate best from close.",
    )
    assert select_winner([make_candidate("one_seed", 0.1), worse])[0] is None
    unstable = make_candidate("unstable", 0.1, 0.11, 0.09, None)
    assert select_winner([unstable, worse])[0] is None and unstable.rank > worse.rank


def test_tables_show_fid_and_the_inception_score():
    scored = make_candidate("a", 4.0, 4.0, fid=4.0, inception_score=7.0)
    header, row, diverged = format_ranking_table(
        summarize_candidates([scored, make_candidate("b", None)])
    )
    assert list(zip(header, row, diverged, strict=True))[1:3] == [
        ("FID", "4 ± 0", "-"),
        ("Inception Score", "7 ± 0", "-"),
    ]


class DirectorySelectedError(Exception):
    pass


# The directories are those that version 0.1.0 chose for these commands.
@pytest.mark.parametrize(
    ("command", "values", "name"),
    [
        ("tune", {"trials": 20, "steps": 2000}, "mnist-tune-33abcfab"),
        ("tune", {"loss": "mmd", "features": "dinov2", "count": 500}, "mnist-tune-199956bb"),
        ("compare", {"losses": "hinge,mmd", "max_minutes": 2, "seed": 3}, "mnist-compare-2aa80713"),
    ],
)
def test_the_same_command_finds_a_format_1_study(command, values, name, monkeypatch):
    def raise_directory(request, directory, *arguments, **options):
        raise DirectorySelectedError(directory)

    monkeypatch.setattr(f"ksd_tf.commands.{command}.Study", raise_directory)
    (directory := Path("runs", name)).mkdir(parents=True)
    (directory / "study.json").write_text(json.dumps({"format_version": 1, "identity": {}}))
    with pytest.raises(DirectorySelectedError) as raised:
        getattr(ksd_tf, command)(dataset="mnist", **values)
    assert raised.value.args == (directory,)

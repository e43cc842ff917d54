"""`tune` and `compare`, from end to end."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from ksd_tf.commands.planning import plan_run
from ksd_tf.commands.study import Study, parse_study_request
from ksd_tf.config import resolve
from ksd_tf.config.defaults import PRESETS
from ksd_tf.config.extensions import LOSSES
from ksd_tf.config.options.studies import CompareOptions
from ksd_tf.errors import OutputError, SettingsError
from ksd_tf.runs.run import Run
from tests.helpers import (
    TINY,
    TINY_FLAGS,
    find_free_port,
    make_smooth_images,
    spawn_command,
    wait_for_exit,
    wait_until_path_exists,
)

FIXTURES = Path(__file__).parent / "fixtures"
OFFLINE = {"features": "builtin", "feature_discriminator": "none"}
PLUGIN = """
import tensorflow as tf
import ksd_tf

def classify_colors(images, weights):
    means = tf.reduce_mean(images, axis=(1, 2))
    return {"features": means, "logits": means / 10}

ksd_tf.register_features("colors", classify_colors)
ksd_tf.register_loss(
    "custom", "ksd_tf.losses.adversarial:mmd", search_space={"sigma": {"min": 5, "max": 9}}
)
"""


def read_training_settings(directory):
    return resolve.select_training_settings(Run.open(directory).settings.model_dump())


def create_study(**values):
    request = parse_study_request("compare", CompareOptions, OFFLINE | values)
    return Study(request, Path("study"), "wasserstein")


def test_automatic_choices_are_made_once_and_shared_by_every_loss(monkeypatch):
    images, budgets = make_smooth_images(100, 32), []

    def select_automatic_settings(values, context):
        budgets.append(values.get("max_minutes"))
        choices = {"mirror": len(budgets) == 1, "augment": False, "anchor": float(len(budgets))}
        return {name: value for name, value in choices.items() if values.get(name) is None}

    monkeypatch.setattr(resolve, "select_automatic_settings", select_automatic_settings)
    (study := create_study(dataset=images, max_minutes=600, batch_size=8)).register({})
    assert budgets[0] != 600 and study.budget == {"steps": None, "max_minutes": 600}
    preset = study.defaults.preset
    monkeypatch.setitem(PRESETS, preset, PRESETS[preset] | {"latent_size": 3})
    reopened = create_study(dataset=images, max_minutes=600, batch_size=8)
    for loss in ("wasserstein", "hinge", "ksd_uniform"):
        settings = reopened.plan_trial("a", {"loss": loss} | study.budget).run.settings
        assert (settings.mirror, settings.anchor, settings.preset) == (True, 1, preset)
        assert settings.latent_size == study.defaults.latent_size != 3
        assert settings.model_dump(include=set(LOSSES[loss].defaults)) == LOSSES[loss].defaults
        assert settings.n_critic == (5 if loss == "wasserstein" else 1)


def test_a_trial_with_another_architecture_gets_the_settings_that_train_would():
    np.savez("data", images=make_smooth_images(100, 32))
    varied = {"loss": "ksd_uniform", "architecture": "style"}
    actual = create_study(dataset="data.npz").plan_trial("a", varied).run.settings
    expected = plan_run(varied | {"dataset": "data.npz", "out": actual.out}).run.settings
    assert actual == expected and actual.r1 > 0


@pytest.mark.parametrize("name", ["table.tex", "study.json"])
@pytest.mark.parametrize("command", ["tune", "compare"])
def test_a_directory_with_foreign_files_is_rejected(source, command, name):
    Path("paper").mkdir()
    Path("paper", name).write_text("{}")
    with pytest.raises(OutputError, match="new or empty"):
        getattr(ksd_tf, command)(**OFFLINE, dataset=source, steps=1, out="paper")
    assert os.listdir("paper") == [name] and Path("paper", name).read_text() == "{}"


def test_hyperband_resumes_promoted_trials_and_survives_divergence():
    np.savez("data", images=make_smooth_images(60, 32))
    options = TINY | OFFLINE | {"dataset": "data.npz", "count": 50, "steps": 6, "out": "search"}
    options |= {"method": "hyperband", "trials": 5, "seeds": 1, "finalists": 1}
    space = {"generator_rate": [1e-3, 1e38, 2e-3]}
    result = ksd_tf.tune(**options, space=space)
    trials = result["trials"]
    assert len(trials) == 5 and trials[-1]["diverged"] and not trials[0]["diverged"]
    (promoted,) = (t["run"] for t in trials if t["share"] == 1 and t["run"] != "defaults")
    checkpoint_names = sorted(os.listdir(f"search/runs/{promoted}/checkpoints"))
    assert checkpoint_names == ["step-0000000002.npz", "step-0000000006.npz"]

    winner = min(result["finalists"], key=lambda finalist: finalist["frechet"])["name"]
    overrides = resolve.validate_overrides(resolve.merge_overrides({}, result["config"]))
    assert not {"steps", "seed", "out"} & overrides.keys()
    # A long budget would change the automatic choices, if the file left any.
    plan = plan_run(overrides | {"seed": 1, "max_minutes": 600})
    actual = resolve.select_training_settings(plan.run.settings.model_dump())
    assert actual == read_training_settings(f"search/runs/{winner}-seed-1")

    assert ksd_tf.tune(**options, space=space) == result
    with pytest.raises(SettingsError, match="the range of generator_rate"):
        ksd_tf.tune(**options, space={"generator_rate": [1e-3]})
    with pytest.raises(SettingsError, match="real_count is 10000 there and 20 here"):
        ksd_tf.tune(**options, space=space, real_count=20)


def test_a_format_1_search_resumes_with_its_features_and_settings(monkeypatch):
    shutil.copytree(FIXTURES / "search-format-1", "search")
    blocks = np.random.RandomState(0).randint(0, 256, (100, 4, 4, 3), np.uint8)
    np.savez("blocks", images=blocks.repeat(4, axis=1).repeat(4, axis=2))
    monkeypatch.setitem(PRESETS, "tiny", PRESETS["tiny"] | {"gain": 123.0})
    options = TINY | {"dataset": "blocks.npz", "steps": 2, "count": 20, "method": "random"}
    result = ksd_tf.tune(**options, trials=3, seeds=1, finalists=1, out="search")

    protocol = result["protocol"]
    assert (protocol["features"], protocol["real_fingerprint"]) == ("builtin", "e283bac8e94abaea")
    distances = {trial["run"]: trial["frechet"] for trial in result["trials"]}
    assert distances.pop("defaults") == 245.08655588833562
    assert distances.pop("trial-1a3182") == 245.19049151185192
    (new_name,) = distances
    old, new = map(read_training_settings, ["search/runs/defaults", f"search/runs/{new_name}"])
    assert {name for name in old if old[name] != new[name]} == {"dataset", "sigma", "b_l", "b_u"}
    assert result["best"]["gain"] == 8


def test_a_shared_search_with_a_plugin_outlives_a_killed_worker_and_a_killed_chief(source):
    Path("plugin.py").write_text(PLUGIN)
    flags = ["tune", *TINY_FLAGS, "--dataset", source, "--count=50", "--steps=6"]
    flags += ["--plugin=plugin.py", "--loss=custom", "--features=colors"]
    flags += ["--trials=6", "--seeds=1", "--finalists=1", "--out=search", "--json"]
    env = os.environ | {"KERASTUNER_ORACLE_PORT": str(find_free_port())}
    chief, worker = (
        spawn_command(*flags, env=env | {"KERASTUNER_TUNER_ID": name}) for name in ("chief", "w1")
    )
    wait_until_path_exists("search/runs/trial-*/run.json", worker)
    assert "w1" in json.loads(Path("search/oracle.json").read_text())["oracle"]["ongoing_trials"]
    worker.kill()
    worker.communicate()
    wait_until_path_exists("search/results/trial-*", chief)
    chief.kill()
    chief.communicate()
    finished = {path: path.stat().st_mtime_ns for path in Path("search/results").glob("*.json")}

    result = json.loads(wait_for_exit(spawn_command(*flags))[0])
    assert len(result["trials"]) == 6 and all(trial["frechet"] for trial in result["trials"])
    assert all(5 <= t["settings"]["sigma"] <= 9 for t in result["trials"] if t["run"] != "defaults")
    assert finished == {path: path.stat().st_mtime_ns for path in finished}


def test_compare_matches_evaluate_and_writes_three_tables(source, cli, unload_plugins):
    Path("plugin.py").write_text(PLUGIN)
    flags = [flag for flag in TINY_FLAGS if "outputs" not in flag]
    flags += ["--plugin=plugin.py", "--features=colors", "--real-count=70", "--count=50"]
    flags += ["--dataset", source, "--steps=3", "--out=study"]
    status, out, _ = cli("compare", *flags, "--losses=mmd_delta,hinge", "--seeds=2", "--json")
    result = json.loads(out)
    assert status == 0 and [row["runs"] for row in result["losses"]] == [2, 2]
    delta, hinge = (
        Run.open(f"study/runs/{loss}-seed-1").settings for loss in ("mmd_delta", "hinge")
    )
    assert (delta.b_u, hinge.outputs, hinge.seed) == (4, 1, 1) and delta.outputs > 1

    expected = ksd_tf.evaluate(
        "study/runs/hinge-seed-1", features="colors", count=50, real_count=70
    )
    (path,) = Path("study/results").glob("hinge-seed-1-*.json")
    keys = ["frechet", "kid", "precision", "recall", "density", "coverage", "classifier_score"]
    assert [json.loads(path.read_text())[key] for key in keys] == [expected[key] for key in keys]
    assert result["protocol"] == expected["protocol"] and "Classifier score" in result["table"][0]

    with Path("study/table.csv").open(encoding="utf-8") as file:
        distances = [float(row["frechet"]) for row in csv.DictReader(file)]
    assert distances == sorted(row["frechet"] for row in result["losses"])
    assert r"shapes \<b\>" in Path("study/table.md").read_text(encoding="utf-8")
    assert r"mmd\_delta &" in Path("study/table.tex").read_text(encoding="utf-8")
    assert "shapes &lt;b&gt;" in Path("study/report.html").read_text(encoding="utf-8")
    status, _, err = cli("compare", *flags, "--losses", "hinge", "--seeds=1", "--export-dir=m")
    assert status == 0 and not err  # it would log a line for any run that it trained
    assert Path("m/1/saved_model.pb").exists()

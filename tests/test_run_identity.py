"""A run is never taken for another: by its directory, its export, its results or its budget."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import ksd_tf
from ksd_tf.commands import train as train_command
from ksd_tf.commands.planning import plan_run
from ksd_tf.config import resolve
from ksd_tf.errors import SettingsError
from ksd_tf.files import write_json
from ksd_tf.runs.export_directory import get_export_directory
from ksd_tf.runs.run import Run
from tests.helpers import TINY, make_smooth_images

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
# fmt: off
ALL_RELEASED_SETTINGS = {
    "dataset": "mnist", "loss": "mmd_delta", "preset": "cpu", "seed": 3, "conditional": True,
    "hold_out": False, "mirror": True, "augment": False, "architecture": "resnet", "width": 8,
    "attention": True, "latent_size": 8, "outputs": 4, "spectral_norm": "none", "gain": 2,
    "penalty": 1, "batch_size": 8, "n_critic": 2, "simultaneous": False, "generator_rate": 1e-3,
    "discriminator_rate": 2e-3, "beta_1": 0, "beta_2": 0.9, "average_half_life": 0.1,
    "fine_tune": "/parent", "sigma": 2, "b_l": 1, "b_u": 3, "anchor": 0, "resolution": "32",
    "crop": 0.5,
}
# fmt: on


# Version 0.1.0 computed these names.
@pytest.mark.parametrize(
    ("overrides", "dataset_name", "expected"),
    [
        ({}, "digits", "digits-ksd_uniform-67f97c51"),
        ({"dataset": "cifar100", "steps": 5}, "cifar100", "cifar100-ksd_uniform-9e7feb9a"),
        (ALL_RELEASED_SETTINGS, "mnist", "mnist-mmd_delta-68115f3e"),
        ({"seed": 1}, "/data/+++", "pictures-ksd_uniform-0d314704"),
    ],
)
def test_default_directories_match_the_release(overrides, dataset_name, expected):
    actual = resolve.get_default_directory(resolve.validate_overrides(overrides), dataset_name)
    assert actual == Path("runs", expected)


def test_released_default_directory_resumes_with_the_presets_budget():
    shutil.copytree(FORMAT_1 / "run", "runs/digits-ksd_uniform-67f97c51")  # it has 10 of 10 steps
    plan = plan_run({})
    assert plan.resumes and plan.run.settings.width == 2
    assert (plan.run.settings.steps, plan.run.settings.max_minutes) == (None, 1)
    named = plan_run({"out": str(plan.run.directory)}).run.settings
    assert (named.steps, named.max_minutes) == (10, None)


def test_run_killed_before_its_first_checkpoint_restarts_as_itself(source, monkeypatch):
    def kill():
        raise KeyboardInterrupt

    monkeypatch.setattr(train_command, "load_tensorflow", kill)
    with pytest.raises(KeyboardInterrupt):
        ksd_tf.train(**TINY, dataset=source, conditional=True, steps=7, out="run")
    original = Run.open("run")
    assert original.data.count == 200 and original.settings.steps == 7
    restarted = plan_run({"out": "run"}).run
    assert (restarted.settings, restarted.data) == (original.settings, original.data)
    assert plan_run({"out": "run", "width": 2}).run.settings.dataset == str(source)

    Path("run/previews").mkdir()
    for name in ("step-0000000005.png", "step-mine.png"):
        Path("run/previews", name).touch()
    with pytest.raises(KeyboardInterrupt):
        ksd_tf.train(out="run")
    assert [path.name for path in Path("run/previews").iterdir()] == ["step-mine.png"]


def test_finished_run_records_a_moved_dataset(trained, source):
    shutil.copytree(trained["run"], "run")
    moved = Path(shutil.copy(source, "moved.npz")).resolve()
    train_command.run_training(plan_run({"out": "run", "dataset": "moved.npz", "steps": 2}))
    settings = Run.open("run").settings
    assert (settings.dataset, settings.steps) == (str(moved), 30)


def test_array_runs_have_their_own_data_exports_and_results(train_eagerly):
    images, labels = make_smooth_images(40), np.arange(40) % 2
    settings = TINY | {"steps": 2, "conditional": True}
    ends = []
    callback = keras.callbacks.LambdaCallback(on_train_end=ends.append)
    first = ksd_tf.train(**settings, dataset=(images, labels), out="a/v1", callbacks=[callback])
    second = ksd_tf.train(**settings, dataset=(images[:30], labels[:30]), out="b/v1")
    assert len(ends) == 1 and Path(first["export"]) == Path("saved_models/v1/1")
    assert Path(second["export"]).full_match("saved_models/v1-*/1")

    Path("a").rename("moved")
    assert get_export_directory(Run.open("moved/v1")) == Path("saved_models/v1")
    assert plan_run({"out": "moved/v1", "steps": 3}).resumes
    assert ksd_tf.audit("moved/v1", count=4)["count"] == 4
    shutil.rmtree("moved/v1/checkpoints")
    card = Path(ksd_tf.train(out="moved/v1", seed=1)["export"], "assets.extra/ksd_tf.json")
    assert card.parts[:3] == ("saved_models", "v1", "2")
    assert json.loads(card.read_text())["audits"] == []

    shutil.rmtree("saved_models/v1")
    assert get_export_directory(Run.open("b/v1")) == Path(second["export"]).parent


def test_released_run_keeps_its_export_directory():
    shutil.copytree(FORMAT_1 / "export", "saved_models/run")
    stored = Run.open(FORMAT_1 / "run")
    released = replace(stored, settings=stored.settings.model_copy(update={"export_dir": None}))
    assert get_export_directory(released) == Path("saved_models/run")
    other = replace(released, data=replace(released.data, label="photos"))
    assert get_export_directory(other).name.startswith("run-")
    assert get_export_directory(plan_run({"out": "run"}).run).name.startswith("run-")


def test_results_are_keyed_by_weights():
    run = plan_run({"out": "run"}).run
    run.add_result("audit", "a" * 64, "10", {"step": 10, "count": 1})
    run.add_result("audit", "b" * 64, "10", {"step": 10, "count": 2})
    assert [result["count"] for result in run.get_results("audit", "a" * 64, 10)] == [1]
    assert run.get_results("audit", "c" * 64, 10) == run.get_results("other", "a" * 64, 10) == []


def test_format_1_results_apply_until_the_run_is_retrained(train_eagerly):
    def get_counts():
        return [result["count"] for result in Run.open("run").get_results("audit", "a" * 64, 10)]

    shutil.copytree(FORMAT_1 / "run", "run")
    write_json(Path("run/results/audit-10.json"), {"format_version": 1, "step": 10, "count": 1})
    assert get_counts() == [1]
    train_command.run_training(plan_run({"out": "run", "steps": 11}))
    assert get_counts() == [1] and Run.open("run").last_format_1_step == 10
    Run.open("run").add_result("audit", "a" * 64, "10", {"step": 10, "count": 2})
    assert get_counts() == [2]

    next(Path("run/results").glob("audit-10-*")).unlink()
    shutil.rmtree("run/checkpoints")
    plan_run({"out": "run", "seed": 1}).run.save()
    assert get_counts() == []


def test_resuming_accepts_auto_and_the_resolved_value(trained):
    for overrides in ({"precision": "auto"}, {"feature_discriminator": "auto"}, {"channels": 3}):
        assert plan_run({"out": trained["run"], **overrides}).run.settings.precision == "float32"
    with pytest.raises(SettingsError, match="channels"):
        plan_run({"out": trained["run"], "channels": 1})


def test_fine_tuning_inherits_what_fits_the_new_data(trained):
    np.savez("gray", images=make_smooth_images(20, 32)[..., :1], labels=np.arange(20) % 5)
    overrides = {"fine_tune": trained["run"], "dataset": "gray.npz"}
    run = plan_run(overrides | {"resolution": 32, "loss": "hinge"}).run
    assert (run.image_spec, len(run.data.class_names)) == ((32, 32, 1), 5)
    assert (run.settings.width, run.settings.latent_size, run.settings.outputs) == (2, 8, 1)
    with pytest.raises(SettingsError, match="latent_size is 8, not 9"):
        plan_run(overrides | {"resolution": 32, "latent_size": 9})

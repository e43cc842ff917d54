import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from ksd_tf.errors import DataError, RunError, SettingsError
from ksd_tf.runs import checkpoints
from ksd_tf.runs.run import Run
from tests.helpers import (
    TINY_FLAGS,
    find_free_port,
    make_smooth_images,
    spawn_command,
    wait_for_exit,
    wait_until_path_exists,
)
from tests.training_helpers import assert_equal_runs, train_tiny, train_without_export


@pytest.fixture
def run(trained):
    shutil.copytree(trained["run"], "run")
    return {"out": "run", "export_dir": "models"}


def test_killed_and_interrupted_runs_equal_an_uninterrupted_run(source, cli):
    common = ["train", *TINY_FLAGS, "--dataset", source, "--deterministic", "--steps=600"]
    common += ["--loss=mmd_normal", "--mirror", "--augment", "--score-every=100", "--json"]
    uninterrupted = spawn_command(*common, "--out=uninterrupted")
    interrupted = [*common, "--out=interrupted"]

    process = spawn_command(*interrupted, "--checkpoint-minutes=0.002")
    wait_until_path_exists("interrupted/previews/step-0000000100.png", process)
    process.send_signal(signal.SIGSTOP)
    status, _, err = cli(*(flag for flag in interrupted if flag != "--deterministic"))
    assert status == 1 and "Another process" in err
    process.kill()
    process.communicate()

    for number, step in ((signal.SIGTERM, 200), (signal.SIGINT, 400)):
        process = spawn_command(*interrupted, "--checkpoint-minutes=60")
        wait_until_path_exists(f"interrupted/previews/step-{step:010d}.png", process)
        process.send_signal(number)
        assert "and saved" in wait_for_exit(process, 128 + number)[1]
        assert step <= Run.open("interrupted").load_checkpoint().progress.step < 600
    assert not Path("saved_models/interrupted").exists()

    out, err = wait_for_exit(spawn_command(*interrupted))
    assert json.loads(out)["export"] == "saved_models/interrupted/1"
    assert err.startswith("Resuming")  # and no TensorFlow noise before it
    wait_for_exit(uninterrupted)
    assert_equal_runs("interrupted", "uninterrupted")


def test_extended_run_equals_a_longer_run_with_other_evaluations(run, source):
    assert ksd_tf.train(**run)["export"] == ksd_tf.train(**run)["export"] == "models/1"
    result = ksd_tf.train(**run, steps=40)
    assert (result["export"], result["exported_step"]) == ("models/2", 40)
    train_tiny("longer", dataset=source, conditional=True, steps=40)
    extended, longer = (Run.open(name).load_checkpoint().arrays for name in ("run", "longer"))
    assert extended.pop("best")
    np.testing.assert_equal(extended, longer)


def test_checkpoint_resumes_on_other_replicas_and_precision(run):
    history = train_without_export(**run, steps=32, replicas=2, precision="float16")
    arrays = Run.open("run").load_checkpoint().arrays
    assert history.step == arrays["counters"]["step"] == 32
    assert arrays["generator_loss_scale"]["dynamic_scale"] > 1


def test_resuming_with_other_settings_or_data_names_the_difference(run):
    with pytest.raises(SettingsError, match=r"sigma is 1\.0 there and 2\.0 here"):
        ksd_tf.train(**run, sigma=2)
    np.savez("other.npz", images=make_smooth_images(200, seed=1))
    with pytest.raises(RunError, match=r"other data.*other\.npz"):
        ksd_tf.train(**run, dataset="other.npz")


@pytest.mark.parametrize("corruption", ["truncate", "flip"])
def test_corrupt_checkpoint_falls_back_to_the_previous_one(run, corruption, cli):
    stored_run = Run.open("run")
    newer = stored_run.load_checkpoint()
    newer.progress.step += 1
    checkpoints.save(stored_run.checkpoints, newer)
    path = checkpoints.paths(stored_run.checkpoints)[0]
    content = bytearray(path.read_bytes())
    content[content.rindex(newer.arrays["last"]["projection/kernel"].tobytes()) + 9] ^= 1
    path.write_bytes(content[:1000] if corruption == "truncate" else content)
    status, _, err = cli("sample", "run", "--count=1")
    assert status == 0 and f"{path.name} is corrupt" in err
    assert stored_run.load_checkpoint().progress.step == 30


def test_full_disk_is_named_and_the_checkpoint_survives(run, cli, monkeypatch):
    def write_to_full_disk(file, **_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(
        checkpoints, "np", type("Full", (), {**vars(np), "savez": staticmethod(write_to_full_disk)})
    )
    files = set(Path("run/checkpoints").iterdir())
    status, _, err = cli("train", "--out=run", "--steps=31")
    assert status == 1 and "No space left on device: run/checkpoints" in err
    assert set(Path("run/checkpoints").iterdir()) == files


def test_impossible_runs_are_rejected():
    np.savez("plain.npz", images=make_smooth_images(40))
    with pytest.raises(DataError, match="needs labels"):
        ksd_tf.train(dataset="plain.npz", conditional=True)
    with pytest.raises(SettingsError, match="Lower --batch-size"):
        ksd_tf.train(dataset="plain.npz", architecture="dcgan", width=1024, resolution=256)


def test_two_workers_agree_with_one_process_and_resume_after_a_kill(source):
    flags = ["train", *TINY_FLAGS, "--dataset", source, "--conditional", "--out=shared"]

    def spawn_workers(*more):
        cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
        tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        return [
            spawn_command(*flags, *more, env=os.environ | {"TF_CONFIG": json.dumps(t)})
            for t in tasks
        ]

    chief, worker = spawn_workers("--steps=100000", "--checkpoint-minutes=0")
    wait_until_path_exists("shared/checkpoints/step-00000000[1-9]*", chief)
    for process in (worker, chief):
        process.kill()
        process.communicate()
    steps = Run.open("shared").load_checkpoint().progress.step + 3
    outputs = [wait_for_exit(process)[0] for process in spawn_workers(f"--steps={steps}")]
    assert "Exported" in outputs[0] and "Exported" not in outputs[1]

    train_tiny("alone", dataset=source, conditional=True, steps=steps)
    shared, alone = (Run.open(name).load_checkpoint().progress for name in ("shared", "alone"))
    assert shared.step == steps
    assert shared.losses[0] == pytest.approx(alone.losses[0], rel=1e-4)
    assert shared.losses[1] == pytest.approx(alone.losses[1], rel=1e-2)

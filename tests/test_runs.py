import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ksd_tf.errors import RunError, UserError
from ksd_tf.files import require_writable
from ksd_tf.runs import checkpoints
from ksd_tf.runs.checkpoints import Checkpoint, TrainingHistory
from ksd_tf.runs.run import Run

RUN = Path(__file__).parent / "fixtures/format-1/run"


def create_checkpoint(step):
    arrays = {"a": {"x/kernel": np.full(3, step), "y": np.ones(2)}, "b": {"z": np.zeros(1)}}
    return Checkpoint(TrainingHistory(step), arrays)


@settings(max_examples=300)
@given(position=st.integers(0, 2000), mask=st.integers(1, 255), truncate=st.booleans())
def test_latest_returns_a_valid_checkpoint_after_corruption(position, mask, truncate):
    shutil.rmtree(directory := Path("checkpoints"), ignore_errors=True)
    for step in (1, 2):
        checkpoints.save(directory, create_checkpoint(step))
    content = bytearray((newest := checkpoints.paths(directory)[0]).read_bytes())
    content[position % len(content)] ^= mask
    newest.write_bytes(content[:position] if truncate else content)
    actual = checkpoints.latest(directory)
    np.testing.assert_equal(actual.arrays, create_checkpoint(actual.progress.step).arrays)


@given(st.integers(0, 1000), st.integers(1, 40))
def test_corrupt_run_json_loads_or_raises_run_error(start, length):
    content = (RUN / "run.json").read_bytes()
    Path("run.json").write_bytes(content[:start] + content[start + length :])
    try:
        assert Run.open(".").data.count
    except RunError as error:
        assert "run.json" in str(error)


def test_run_with_only_corrupt_checkpoints_does_not_restart():
    checkpoints.save(Path("checkpoints"), create_checkpoint(1))
    checkpoints.paths(Path("checkpoints"))[0].write_bytes(b"")
    with pytest.raises(RunError, match="Every checkpoint"):
        checkpoints.latest(Path("checkpoints"))


def test_latest_follows_a_trainer_that_deletes_the_listed_checkpoint(monkeypatch, caplog):
    directory, read_checkpoint = Path("checkpoints"), checkpoints._read_checkpoint
    checkpoints.save(directory, create_checkpoint(1))

    def read_after_two_saves(path, groups):
        for step in (2, 3):
            checkpoints.save(directory, create_checkpoint(step))
        return read_checkpoint(path, groups)

    monkeypatch.setattr(checkpoints, "_read_checkpoint", read_after_two_saves)
    assert checkpoints.latest(directory).progress.step == 3
    assert not caplog.messages


@pytest.mark.parametrize(("score", "expected"), [(1.45, ("last", 25)), (1.55, ("best", 10))])
def test_earlier_generator_is_selected_only_if_a_third_better(score, expected):
    best, final = {"step": 10, "frechet": 1.0}, {"step": 25, "frechet": score}
    history = TrainingHistory(step=25, scores=[best], best=best, final=final)
    assert history.select_generator() == expected


def test_unwritable_directory_is_named(monkeypatch):
    Path("file").touch()
    with pytest.raises(UserError, match="file is not a directory"):
        require_writable(Path("file/run"))
    monkeypatch.setattr("os.access", lambda *_: False)  # root could write anywhere
    with pytest.raises(UserError, match="read-only"):
        require_writable(Path("new/run"))

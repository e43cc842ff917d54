import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ksd_tf.commands.planning import plan_run
from ksd_tf.config import resolve
from ksd_tf.config.defaults import PRESETS
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.preprocessing import PreprocessingConfig
from ksd_tf.errors import SettingsError
from ksd_tf.runs.run import Run


def resolve_config(content, **flags):
    Path("config.yaml").write_bytes(content)
    return resolve.resolve_static_settings(
        resolve.validate_overrides(resolve.merge_overrides(flags, "config.yaml"))
    )


def test_flags_then_config_then_loss_then_preset():
    actual = resolve_config(b"preset: paper\nloss: wasserstein\ngain: 3\nwidth: 5", width=7)
    assert (actual.width, actual.gain, actual.n_critic, actual.batch_size) == (7, 3, 5, 64)


def test_budget_override_replaces_the_presets_budget():
    actual = resolve.resolve_static_settings({"preset": "cpu", "steps": 5})
    assert (actual.steps, actual.max_minutes) == (5, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(encoding):
    actual = resolve_config("Generator-Rate: 5e-4\r\n\r\ndataset: caña  \r\n".encode(encoding))
    assert (actual.generator_rate, actual.dataset) == (0.0005, "caña")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"sigam: 2", "Did you mean 'sigma'"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"dataset:", "dataset has no value"),
        (b"- 1", "setting: value"),
        (b"sigma: [1, 2]", "sigma should be a valid number"),
        (b"sigma: .nan", "finite"),
        (b"steps: true", "steps"),
        (b"sigma: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_bad_config_names_the_cause(content, message):
    with pytest.raises(SettingsError, match=message):
        resolve_config(content)


VALID_VALUES = {
    "loss": st.sampled_from(sorted(LOSSES.builtin_names)),
    "preset": st.sampled_from(sorted(PRESETS)),
    "architecture": st.sampled_from(sorted(ARCHITECTURES.builtin_names)),
    "sigma": st.floats(0.01, 100),
    "gain": st.floats(0.01, 100),
    "seed": st.integers(0, 2**32 - 1),
    "width": st.integers(1, 1024),
    "batch_size": st.integers(2, 512),
    "steps": st.integers(1, 10**6),
    "augment": st.booleans(),
    "resolution": st.sampled_from([16, 48, 1024, "192x128"]),
}
INVALID_VALUES = {
    "loss": st.text(max_size=2),
    "sigma": st.floats(max_value=0) | st.sampled_from([math.nan, math.inf]),
    "seed": st.integers(max_value=-1) | st.integers(min_value=2**32),
    "width": st.booleans() | st.just(1.5) | st.lists(st.none()),
    "batch_size": st.integers(max_value=1),
    "augment": st.integers(min_value=2),
    "resolution": st.sampled_from([0, 20, 2048, "16x", "16x20"]),
}


@given(st.fixed_dictionaries({}, optional=VALID_VALUES), st.booleans())
def test_valid_overrides_are_accepted_and_kept(values, as_text):
    flags = {name: str(value) for name, value in values.items()} if as_text else values
    actual = resolve.resolve_static_settings(resolve.validate_overrides(flags))
    assert actual.model_dump(include=set(values)) == values


@pytest.mark.parametrize("name", INVALID_VALUES)
@given(data=st.data())
def test_one_invalid_override_is_named_in_one_line(name, data):
    values = data.draw(st.fixed_dictionaries({}, optional=VALID_VALUES))
    with pytest.raises(SettingsError, match=name) as error:
        resolve.validate_overrides(values | {name: data.draw(INVALID_VALUES[name])})
    assert "\n" not in str(error.value)


def test_new_run_stores_every_automatic_choice(source):
    run = plan_run({"dataset": str(source), "out": "run"}).run
    run.save()
    stored = Run.open("run")
    assert (stored.settings, stored.data) == (run.settings, run.data)
    for name in ("preset", "resolution", "mirror", "augment", "precision", "feature_discriminator"):
        assert getattr(stored.settings, name) not in (None, "auto"), name
    assert stored.image_spec == (16, 16, 3) and stored.preprocessing.data_version > 1


def test_automatic_presets_do_not_change_how_data_loads():
    """The dataset is loaded before one of them is chosen."""
    for name in PRESETS.keys() - {"paper", "celeba", "mini_imagenet"}:
        assert not PRESETS[name].keys() & {"dataset", *PreprocessingConfig.model_fields}


def test_the_default_directory_ignores_budget_devices_and_logging():
    default = resolve.get_default_directory({"seed": 1}, "mnist")
    assert default.name.startswith("mnist-ksd_uniform-")
    assert default == resolve.get_default_directory({"seed": 1, "steps": 9, "replicas": 2}, "mnist")
    assert default != resolve.get_default_directory({"seed": 2}, "mnist")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--loss ksd", "Unknown loss 'ksd'"),
        ("--b-l 2 --b-u 2", "b_l must be less than b_u"),
        ("--sigma 0", "sigma should be greater"),
        ("--batch-size 1", "batch_size should be greater"),
        ("--batch-size 10 --replicas 4", "multiple of the 4 replicas; got 10"),
        ("--batch-size 2000", "Too few images"),
        ("--dataset ./nowhere", "No such file or directory"),
        ("--stpes 3", "Did you mean '--steps'"),
        ("--config none.yaml", "No such file or directory: none.yaml"),
    ],
)
def test_bad_settings_get_one_line_before_tensorflow_loads(arguments, message):
    script = "import sys; sys.modules['tensorflow'] = None; import ksd_tf.__main__"
    command = [sys.executable, "-c", script, "train", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and not result.stdout
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not list(Path().iterdir())

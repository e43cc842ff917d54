"""A user's loss and architecture work in every command, and only `--plugin` imports code."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from ksd_tf.config import resolve
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.errors import SettingsError
from ksd_tf.export.formats import FORMATS
from ksd_tf.runs.run import Run

EXAMPLE = Path(__file__).parents[1] / "examples/plugin.py"
FLAGS = ["--architecture=mlp", "--width=2", "--batch-size=8", "--precision=float32", "--steps=2"]
REGISTRATION = "import ksd_tf\nksd_tf.register_loss('my_loss', 'ksd_tf.losses.adversarial:hinge')\n"

pytestmark = pytest.mark.usefixtures("unload_plugins")


@pytest.fixture
def run_with_example(cli):
    def run_command(*arguments):
        exit_status, stdout, stderr = cli(*arguments, "--plugin", EXAMPLE, "--json")
        assert exit_status == 0, stderr
        return json.loads(stdout)

    return run_command


def test_example_trains_evaluates_and_exports(run_with_example, cli, source, unload_plugins):
    flags = [*FLAGS, "--loss=ksd_logistic", "--conditional", "--dataset", source]
    export = run_with_example("train", *flags, "--out=run")["export"]
    model = ksd_tf.load_run("run")
    assert model.generator.get_layer("hidden_0").kernel.shape == (32 + 16, 16)
    served = FORMATS["savedmodel"].load(Path(export), "serving_default")
    actual = served(seed=np.array([3, 4]), label=np.array([2, 0]))
    assert np.abs(actual - model.generate_images([3, 4], [2, 0]).astype(int)).max() <= 1
    assert run_with_example("evaluate", "run", "--count=20", "--features=builtin")["frechet"] > 0
    assert Path(run_with_example("export", "run", "--format=onnx")["export"], "model.onnx").exists()

    unload_plugins()
    exit_status, _, stderr = cli("sample", "run")
    assert exit_status == 1 and "'ksd_logistic'" in stderr and "--plugin" in stderr
    assert "ksd_logistic" not in LOSSES and EXAMPLE.name not in Path("run/run.json").read_text()


def test_example_goes_through_compare(run_with_example, train_eagerly):
    losses = ["--losses", "ksd_logistic", "ksd_normal"]
    result = run_with_example("compare", *FLAGS, *losses, "--seeds=1", "--count=20")
    assert {row["name"] for row in result["losses"] if row["frechet"] > 0} == set(losses[1:])
    runs = map(Run.open, Path(result["out"], "runs").iterdir())
    first, second = (run.load_checkpoint().progress.losses[0]["generator_loss"] for run in runs)
    assert first != pytest.approx(second, rel=1e-4)  # one loss would differ only by rounding


def test_tune_searches_the_example_architectures_space(run_with_example, train_eagerly):
    options = ["--trials=2", "--finalists=1", "--seeds=1", "--count=20", "--out=search"]
    result = run_with_example("tune", *FLAGS, "--loss=ksd_logistic", *options)
    (trial,) = (trial for trial in result["trials"] if trial["settings"])
    assert trial["settings"].keys() == {"sigma", "b_l", "b_u", "latent_size"}
    settings = Run.open(Path("search/runs", trial["run"])).settings
    assert (settings.architecture, settings.loss) == ("mlp", "ksd_logistic")
    assert settings.latent_size == trial["settings"]["latent_size"]


@pytest.mark.parametrize("plugin", ["my_plugin.py", "my_plugin"])
def test_help_lists_the_names_of_a_plugin(plugin, cli):
    Path("my_plugin.py").write_text(REGISTRATION + "print('loaded')")
    assert "my_loss" not in cli("train", "--help")[1]
    _, stdout, stderr = cli("train", "--help", "--plugin", plugin)
    assert "my_loss" in stdout and stderr == "loaded\n"
    sys.modules.pop("my_plugin", None)


def test_python_commands_take_the_plugin_keyword():
    Path("my_plugin.py").write_text(REGISTRATION)
    with pytest.raises(SettingsError, match="b_l must be less"):  # so the loss was accepted
        ksd_tf.train(plugin="my_plugin.py", loss="my_loss", b_l=9)


@pytest.mark.parametrize(
    ("plugin", "content", "message"),
    [
        ("absent.py", None, "plugin absent.py is not an existing"),
        ("absent_module", None, "No module named 'absent_module'"),
        ("bad.py", "x = 1\nx / 0", "bad.py, line 2"),
        ("bad.py", "def (", "SyntaxError"),
        ("bad.py", "import ksd_tf; ksd_tf.register_loss('hinge', print)", "built-in loss"),
    ],
)
def test_failing_plugin_is_reported_in_one_line(plugin, content, message, cli):
    if content:
        Path(plugin).write_text(content)
    exit_status, _, stderr = cli("data", "digits", "--plugin", plugin)
    assert exit_status == 1 and message in stderr and stderr.count("\n") == 1


def test_config_file_cannot_import_a_plugin(cli):
    Path("my_plugin.py").write_text(REGISTRATION)
    Path("config.yaml").write_text("plugin: my_plugin.py")
    exit_status, _, stderr = cli("train", "--config=config.yaml")
    assert exit_status == 2 and "Pass --plugin" in stderr and "my_loss" not in LOSSES


def test_architecture_defaults_override_the_loss_and_the_preset():
    ksd_tf.register_loss("my_loss", print, defaults={"gain": 2, "n_critic": 2, "width": 2})
    ksd_tf.register_architecture("my_network", print, print, defaults={"gain": 3, "width": 3})
    overrides = {"preset": "paper", "loss": "my_loss", "architecture": "my_network", "width": 4}
    settings = resolve.resolve_static_settings(overrides)
    assert (settings.batch_size, settings.n_critic, settings.gain, settings.width) == (64, 2, 3, 4)
    assert "my_network" in ARCHITECTURES

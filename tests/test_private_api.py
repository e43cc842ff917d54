"""Each use of a private library API still works, and `private_api.py` is the only one with any."""

import ast
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import ksd_tf
from ksd_tf.runtime import private_api

PACKAGE = Path(ksd_tf.__file__).parent
PRIVATE_MODULES = ("keras.src", "keras_tuner.src", "tensorflow.python", "tensorflow_datasets.core")
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields", "_make"}


def create_oracle(base=keras_tuner.oracles.RandomSearchOracle):
    space = keras_tuner.HyperParameters()
    space.Float("x", 0.0, 1.0)
    oracle = base(keras_tuner.Objective("loss", "min"), max_trials=3, hyperparameters=space)
    oracle._set_project_dir(".", "search")
    return oracle


def find_private_uses(trees):
    """Yield private imports, and private attributes that no code in `trees` defines."""
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    defined = set(NAMED_TUPLE_METHODS)
    for _, node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                defined.add(name)
    for file_name, node in nodes:
        match node:
            case ast.ImportFrom(module=str(module)) | ast.Import(names=[ast.alias(name=module)]):
                if module.startswith(PRIVATE_MODULES) or "._" in module:
                    yield file_name, module
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                if name not in defined:
                    yield file_name, name


def test_only_private_api_uses_private_names():
    paths = PACKAGE.rglob("*.py")
    trees = {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in paths}
    uses = set(find_private_uses(trees))
    allowed = {use for use in uses if Path(use[0]).name == "private_api.py"}
    assert {"_flatten_layers", "tensorflow.python.eager"} <= {name for _, name in allowed}
    assert uses == allowed


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads /proc/cpuinfo"
)
def test_cpu_features_match_the_kernels():
    flags, features = Path("/proc/cpuinfo").read_text().split(), private_api.get_cpu_features()
    assert "SSE2" in features
    assert ("AVX2" in features) == ("avx2" in flags)
    assert ("AVX512BF16" in features) == ("avx512_bf16" in flags)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_custom_gradient_replaces_the_true_one(wrap):
    variable = tf.Variable(3.0)

    def compute_gradient():
        with tf.GradientTape() as tape:
            y = private_api.call_with_custom_gradient(
                lambda x: (x * x, lambda dy: [7 * dy]), variable
            )
        return y, tape.gradient(y, variable)

    assert list(map(float, wrap(compute_gradient)())) == [9, 7]


def test_frozen_function_ignores_later_assignments():
    variable = tf.Variable(2.0)
    function = tf.function(lambda x: variable * x, autograph=False)
    frozen = private_api.freeze_variables(function.get_concrete_function(tf.TensorSpec([])))
    variable.assign(0)
    assert float(frozen(tf.constant(3.0))[0]) == 6


def test_flatten_layers_reaches_inside_plain_layers():
    inner = keras.layers.Dense(1)
    outer = keras.layers.TimeDistributed(inner)
    assert {outer, inner} <= set(private_api.flatten_layers(keras.Sequential([outer])))


def test_adam_moments_belong_to_their_variable():
    variables = [keras.Variable(np.zeros(1, "float32")) for _ in range(2)]
    optimizer = keras.optimizers.Adam(beta_1=0.5, beta_2=0.75)
    optimizer.apply([tf.constant([2.0]), tf.constant([8.0])], variables)
    first, second = private_api.get_adam_moments(optimizer, variables[1])
    assert (first.numpy(), second.numpy()) == (0.5 * 8, 0.25 * 8**2)


def test_tuner_trial_round_trips_through_its_state():
    trial = create_oracle().create_trial("chief")
    restored = private_api.restore_tuner_trial(trial.get_state())
    assert restored.trial_id == trial.trial_id
    assert restored.hyperparameters.values == trial.hyperparameters.values


def test_oracle_class_writes_no_trial_files():
    base = keras_tuner.oracles.RandomSearchOracle
    create_oracle(private_api.create_oracle_class(base)).create_trial("chief")
    assert not list(Path().rglob("trial.json"))
    create_oracle(base).create_trial("chief")
    assert list(Path().rglob("trial.json"))


def test_oracle_client_gets_a_trial_from_the_server(monkeypatch):
    oracle, server = create_oracle(), grpc.server(ThreadPoolExecutor(1))
    private_api.add_oracle_to_server(oracle, server)
    monkeypatch.setenv("KERASTUNER_ORACLE_IP", "127.0.0.1")
    monkeypatch.setenv("KERASTUNER_ORACLE_PORT", str(server.add_insecure_port("127.0.0.1:0")))
    monkeypatch.setenv("KERASTUNER_TUNER_ID", "worker")
    server.start()
    try:
        trial = private_api.create_oracle_client(oracle, 10).create_trial("worker")
    finally:
        server.stop(0).wait()
    assert oracle.ongoing_trials["worker"].trial_id == trial.trial_id
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        private_api.create_oracle_client(oracle, 0.1).get_space()


def test_tfds_downloads_have_a_timeout_and_few_retries(monkeypatch):
    import requests
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.utils import gcs_utils

    def report_request(adapter, request, timeout=None, **_):
        raise ConnectionError(timeout, adapter.max_retries.total)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", report_request)
    private_api.configure_tfds_downloads()
    with pytest.raises(ConnectionError) as error, downloader._open_url("http://127.0.0.1/file"):
        pass
    assert error.value.args == ((4, 60), 2)
    monkeypatch.setattr(gcs_utils, "exists", None)  # TFDS must not ask Google Cloud Storage
    assert gcs_utils.gcs_listdir("dataset_info") is None

"""Every use of a private API of NumPy, TensorFlow, Keras, KerasTuner or TFDS.

Each function says why no public API serves, and imports its library only when it is called.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras
    from tensorflow import Tensor

TFDS_TIMEOUT_SECONDS = (4, 60)  # to connect, and between bytes
TFDS_MAX_RETRIES = 2


@cache
def get_cpu_features() -> frozenset[str]:
    """Return the processor's instruction sets, such as "AVX2" and "AVX512BF16".

    `numpy.show_config` names only groups of them, and none of those is bfloat16.
    """
    from numpy._core._multiarray_umath import __cpu_features__

    return frozenset(name for name, is_present in __cpu_features__.items() if is_present)


def call_with_custom_gradient(
    forward: Callable[..., tuple[Tensor, Callable[..., Any]]], *inputs: Tensor
) -> Tensor:
    """Call `forward(*inputs)`, which returns one tensor and its gradient function.

    `tf.custom_gradient` does the same, but its global registry keeps every traced graph alive.
    """
    import tensorflow as tf
    from tensorflow.python.eager import record

    inputs = tuple(map(tf.convert_to_tensor, inputs))  # a tape cannot record a variable
    with record.stop_recording():
        output, gradient_fn = forward(*inputs)
    record.record_operation("CustomGradient", [output], list(inputs), gradient_fn)
    return output


def freeze_variables(concrete_function: Any) -> Any:
    """Return `concrete_function` with constants in place of its variables.

    TensorFlow 2 has no public form of this.
    """
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(concrete_function)


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and all layers nested in it. `Model.layers` omits a plain layer's children."""
    return list(layer._flatten_layers())


def get_adam_moments(
    optimizer: keras.optimizers.Adam, variable: Any
) -> tuple[keras.Variable, keras.Variable]:
    """Return the first and second moment that the built `optimizer` keeps for `variable`.

    `optimizer.variables` does not say which variable a moment belongs to.
    """
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def restore_tuner_trial(state: dict[str, Any]) -> Any:
    """Return the KerasTuner trial whose `get_state()` was `state`. `Trial` is not exported."""
    from keras_tuner.src.engine.trial import Trial

    return Trial.from_state(state)


def create_oracle_class(base: type) -> type:
    """Return a subclass of the oracle `base` that does not write a file for each trial.

    `Oracle.save` is public, but `Oracle` also writes each trial on its own, not atomically.
    """
    return type(base.__name__, (base,), {"_save_trial": lambda self, trial: None})


def add_oracle_to_server(oracle: Any, server: Any) -> None:
    """Serve `oracle` on a gRPC `server`. KerasTuner's own server never gives up on a worker."""
    from keras_tuner.src import protos
    from keras_tuner.src.distribute import oracle_chief

    servicer = oracle_chief.OracleServicer(oracle)
    protos.get_service_grpc().add_OracleServicer_to_server(servicer, server)


def create_oracle_client(oracle: Any, timeout_seconds: float) -> Any:
    """Return a proxy for the chief's `oracle`. Only a whole `Tuner` creates one publicly."""
    from keras_tuner.src.distribute import oracle_client

    oracle_client.TIMEOUT = timeout_seconds
    return oracle_client.OracleClient(oracle)


@cache
def configure_tfds_downloads() -> None:
    """Make TFDS fail within seconds without a network. It has no setting for any of this."""
    from tensorflow_datasets.core.download import downloader

    # Its 10 retries back off for over three minutes.
    downloader.MAX_RETRIES = TFDS_MAX_RETRIES
    # It sets no timeout, so it hangs behind a firewall that drops packets.
    downloader._open_with_requests = partial(
        downloader._open_with_requests, timeout=TFDS_TIMEOUT_SECONDS
    )

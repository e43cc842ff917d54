"""Share an oracle between the chief and the workers of a search, over gRPC."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc

from ksd_tf.errors import RunError, SettingsError
from ksd_tf.runtime.private_api import add_oracle_to_server, create_oracle_client

CHIEF_TIMEOUT_SECONDS = 60
NO_CHIEF_MESSAGE = "The search's chief does not answer. Start it, then this worker."


def get_tuner_id() -> str:
    """Return this process's name in the search. KerasTuner's chief has "chief" in it."""
    return os.environ.get("KERASTUNER_TUNER_ID", "chief")


@contextmanager
def serve_oracle(oracle: Any) -> Iterator[None]:
    """Answer workers in a background thread while the context is open."""
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    add_oracle_to_server(oracle, server)
    try:
        server.add_insecure_port(_get_address())
    except RuntimeError:
        raise SettingsError(f"Cannot listen on {_get_address()}. Is the port in use?") from None
    server.start()
    try:
        yield
    finally:
        server.stop(grace=1).wait()


def wait_for_chief() -> None:
    """Return once the chief listens, which it does only after recording the study."""
    with grpc.insecure_channel(_get_address()) as channel:
        try:
            grpc.channel_ready_future(channel).result(CHIEF_TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            raise RunError(NO_CHIEF_MESSAGE) from None


@contextmanager
def connect_to_chief(oracle: Any) -> Iterator[Any]:
    """Yield a proxy for the chief's copy of `oracle`. A lost connection raises `RunError`."""
    _get_address()  # the client reads the same variables
    try:
        yield create_oracle_client(oracle, CHIEF_TIMEOUT_SECONDS)
    except grpc.RpcError:
        raise RunError(NO_CHIEF_MESSAGE) from None


def _get_address() -> str:
    host = os.environ.setdefault("KERASTUNER_ORACLE_IP", "127.0.0.1")
    if not (port := os.environ.get("KERASTUNER_ORACLE_PORT", "")).isdecimal():
        raise SettingsError("A shared search needs a port number in KERASTUNER_ORACLE_PORT.")
    return f"{host}:{port}"

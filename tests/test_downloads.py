"""Downloads of pretrained weights, from a server on loopback."""

import threading
import time
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from ksd_tf.errors import DataError
from ksd_tf.pretrained.weights import DownloadError, PretrainedWeights
from tests.helpers import TINY_FLAGS, find_free_port

CONTENT = safetensors.numpy.save({"kernel": np.arange(1000, dtype=np.float32)})
DIGEST = sha256(CONTENT).hexdigest()


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.command)
        self.send_response(200)
        self.send_header("Content-Length", len(CONTENT))
        self.send_header("ETag", DIGEST)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT[: self.server.byte_limit])

    def do_CONNECT(self):
        self.server.requests.append(self.command)
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def set_endpoint(monkeypatch, tmp_path):
    """A function that points the hub's client, with an empty cache, at another address."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        for variable in (name, name.upper()):
            monkeypatch.delenv(variable, raising=False)

    def set_hub_endpoint(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.close_session()

    yield set_hub_endpoint
    huggingface_hub.close_session()


@pytest.fixture
def server(set_endpoint):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.byte_limit = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        set_endpoint(server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["hub", "url"])
def published(request, server, tmp_path):
    address = "test/model" if request.param == "hub" else f"{server.url}/{tmp_path.name}/w"
    return PretrainedWeights(address, DIGEST)


def test_cached_weights_load_without_a_request(server, published):
    assert published.load()[0]["kernel"][999] == 999 and "GET" in server.requests
    server.requests.clear()
    assert published.load()[1] == DIGEST and server.requests == []


def test_a_dropped_download_raises_download_error_and_can_be_repeated(
    server, published, monkeypatch
):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    server.byte_limit = 100
    with pytest.raises(DownloadError, match="Could not download"):
        published.load()
    server.byte_limit = None
    assert published.load()[1] == DIGEST


def test_a_refusing_proxy_raises_download_error_without_retries(server, set_endpoint, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", server.url)
    set_endpoint(f"https://127.0.0.1:{server.server_port}")
    with pytest.raises(DownloadError, match=r"403.*Check the network or proxy"):
        PretrainedWeights("test/model", DIGEST).load()
    assert server.requests == ["CONNECT"]


def test_a_download_with_another_hash_is_rejected(server):
    with pytest.raises(DataError, match="SHA-256"):
        PretrainedWeights("test/model", "0" * 64).load()


@pytest.mark.parametrize("command", ["tune", "compare", "evaluate"])
def test_offline_commands_stop_before_writing_and_name_builtin_features(
    command, cli, source, set_endpoint, monkeypatch
):
    set_endpoint(f"http://127.0.0.1:{find_free_port()}")
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("The download was retried."))
    flags = [*TINY_FLAGS, "--dataset", source, "--steps=1", "--out=study"]
    status, _, err = cli(
        command, *["--real", source, "--fake", source] if command == "evaluate" else flags
    )
    assert status == 1 and "timm/resnet18" in err and "--features builtin" in err
    assert not Path("study").exists()

"""The pretrained networks. Tests that download weights need the `real_data` fixture."""

import io
import json
import pickle
import struct
import sys
import types
from collections import OrderedDict
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ksd_tf
from ksd_tf.errors import DataError
from ksd_tf.metrics.features.extractor import Extractor
from ksd_tf.metrics.features.lpips import LPIPS, STAGE_LAYERS
from ksd_tf.pretrained import weights
from ksd_tf.pretrained.torch_file import read_state_dict
from ksd_tf.pretrained.winograd import apply_fast_conv2d
from tests.helpers import make_smooth_images

EXPECTED = json.loads((Path(__file__).parent / "fixtures/features.json").read_text())


def download_hub_file(name):
    try:
        return weights.PretrainedWeights(name, "").download()
    except weights.DownloadError as error:
        pytest.skip(f"{name} is not available: {error}")


def test_inception_matches_torch_fidelity(real_data):
    reference = np.load(real_data / "reference/inception.npz")
    extractor = Extractor("inception", download_hub_file("timm/inception_v3.tv_in1k"))
    actual = extractor(reference["images"])
    np.testing.assert_allclose(actual["features"], reference["fidarch_pool"], atol=1e-4)
    np.testing.assert_allclose(actual["logits"], reference["fidarch_logits_unbiased"], atol=1e-3)
    assert not extractor.gives_fid  # these are not the weights of 2015


@pytest.mark.parametrize(("name", "resolution"), [("resnet18", 96), ("dinov2", 224)])
def test_features_match_pytorch(real_data, name, resolution):
    image = (np.indices((resolution, resolution, 3)) ** 2).sum(axis=0)[None].astype(np.uint8)
    actual = Extractor(name)(image)["features"][0, :32]
    np.testing.assert_allclose(actual, EXPECTED[name], atol=1e-3)


def test_lpips_matches_reference_values_and_appears_in_the_report(real_data, trained):
    directory = real_data / "reference"
    files = {
        "lpips_weights": download_hub_file(weights.VGG16.address),
        "lpips_heads": directory / "lpips_v0.1_vgg_heads.npz",
    }
    ref, p0, p1 = (
        np.asarray(Image.open(directory / f"lpips_ex_{n}.png").convert("RGB"))
        for n in ("ref", "p0", "p1")
    )
    expected = list(json.loads((directory / "metrics.json").read_text()).values())[-2:]
    np.testing.assert_allclose(
        LPIPS(*files.values())(np.stack([ref, ref]), np.stack([p0, p1])), expected, atol=1e-3
    )
    result = ksd_tf.evaluate(trained["run"], features="builtin", count=60, lpips=True, **files)
    assert all(0 < row["lpips_diversity"] < 1 for row in result["by_class"])
    assert "LPIPS between random pairs" in Path(result["report"]).read_text(encoding="utf-8")


def test_lpips_composites_alpha_and_reduces_large_images():
    random, channels, vgg, heads = np.random.default_rng(0), 3, {}, {}
    for stage, layers in enumerate(STAGE_LAYERS):
        heads[f"lin{stage}.model.1.weight"] = np.ones((1, 4, 1, 1))
        for layer in layers:
            vgg[f"features.{layer}.weight"] = random.normal(0, 0.3, (4, channels, 3, 3))
            vgg[f"features.{layer}.bias"], channels = np.full(4, 0.1), 4
    np.savez("vgg", **vgg)
    np.savez("heads", **heads)
    lpips = LPIPS("vgg.npz", "heads.npz")
    a, b = make_smooth_images(2, 256)[:, None, :128]
    expected = lpips(a, np.full_like(b, 255))
    assert expected > 0.1
    transparent = np.concat([b, np.zeros_like(b[..., :1])], axis=-1)
    enlarged = (x.repeat(4, axis=1).repeat(4, axis=2) for x in (a, transparent))
    np.testing.assert_allclose(lpips(*enlarged), expected, rtol=0.01)


@pytest.mark.parametrize(("size", "pad"), [(3, True), (12, True), (5, True), (6, False)])
def test_winograd_convolution_matches_direct_convolution(size, pad):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, size, size, 128), np.float32)
    kernel, bias = random.standard_normal((7, 128, 3, 3), np.float32), np.arange(7, dtype="f4")
    padded = np.pad(x.astype("f8"), [(0, 0), (int(pad),) * 2, (int(pad),) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcij,fcij->nhwf", windows, kernel) + bias
    actual = apply_fast_conv2d(tf.constant(x), kernel, bias, pad=pad)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_weights_for_another_network_are_rejected(real_data):
    with pytest.raises(DataError, match="not weights for dinov2"):
        Extractor("dinov2", download_hub_file(weights.RESNET18.address))(make_smooth_images(1))


@pytest.fixture
def torch_file(monkeypatch):
    """A state dict in PyTorch's old format, written with stubs for its two types."""
    storage = type("FloatStorage", (), {"__module__": "torch"})
    rebuild = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    for stub in (storage, rebuild):
        module = types.ModuleType(stub.__module__)
        setattr(module, stub.__name__, stub)
        monkeypatch.setitem(sys.modules, stub.__module__, module)

    class Transposed:
        def __reduce__(self):
            return rebuild, (..., 0, (3, 2), (1, 3), False, OrderedDict())

    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", storage, "key", "cpu", 6, None) if value is ... else None

    content = io.BytesIO()
    for part in (0x1950A86A20F9469CFC6C, 1001, {}, OrderedDict(w=Transposed()), ["key"]):
        Writer(content, 2).dump(part)
    Path("weights.pth").write_bytes(content.getvalue() + struct.pack("<q6f", 6, *range(6)))
    return Path("weights.pth")


def test_a_pickle_is_read_only_if_its_hash_matches(torch_file):
    with pytest.raises(DataError, match="never opened"):
        weights.load_weights(weights.INCEPTION_2015, torch_file)
    published = weights.PretrainedWeights(
        "weights.pth", sha256(torch_file.read_bytes()).hexdigest()
    )
    assert weights.load_weights(published, torch_file)[0]["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_pickle_reader_admits_only_tensors():
    Path("other.pth").write_bytes(pickle.dumps(Path("x")))
    with pytest.raises(pickle.UnpicklingError, match="not a tensor type"):
        read_state_dict(Path("other.pth"))

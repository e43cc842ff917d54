import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from huggingface_hub import ModelCard
from PIL import Image

import ksd_tf
from ksd_tf.errors import RunError
from ksd_tf.export.formats import FORMATS
from ksd_tf.export.quantization import quantize_array
from ksd_tf.reports.model_card import write_model_card
from tests.serving_helpers import (
    STYLE_CLASS_NAMES,
    STYLE_SHAPE,
    assert_images_close,
    get_style_run,
    get_wide_run,
    sample_images,
)

CLIENT = """
import sys, numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
calls, seed, label = model.signatures, np.arange(5, 305), np.arange(5, 305) % 3
serve = calls["serving_default"]
png = calls["png"](seed=seed[:2], label=label[:2])["image_bytes"]
with tf.compat.v1.Session(graph=tf.Graph()) as session:  # as TensorFlow Serving loads it
    graph = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
    served = graph.signature_def["serving_default"]
    feed = {served.inputs["seed"].name: seed, served.inputs["label"].name: label}
    through_session = session.run(served.outputs["image"].name, feed)
np.savez(
    "served.npz",
    together=serve(seed=seed, label=label)["image"],
    alone=[serve(seed=seed[[i]], label=label[[i]])["image"][0] for i in range(300)],
    png=[tf.io.decode_png(content) for content in png],
    zero=calls["from_latent"](latent=np.zeros((1, 8), "f4"), label=label[:1])["image"],
    session=through_session,
)
assert "ksd_tf" not in sys.modules
"""


def export(run, **options):
    return Path(ksd_tf.export_run(run, export_dir="models", **options)["export"])


def test_savedmodel_serves_the_images_of_sample_without_the_package(trained):
    subprocess.run([sys.executable, "-c", CLIENT, trained["export"]], check=True)
    served, expected = np.load("served.npz"), sample_images(trained["run"], seed=5, count=300)
    assert len(np.unique(expected, axis=0)) == 300
    for name in ("together", "alone", "session", "png"):
        # The kernels' float32 rounding depends on the batch size, and can change a rare pixel.
        errors = np.abs(served[name] - expected[: len(served[name])])
        assert errors.max() <= 1 and np.count_nonzero(errors) <= 10
    assert_images_close(served["zero"], sample_images(trained["run"], seeds=[5], truncation=0))


def test_saved_model_cli_runs_the_export(trained):
    command = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli", "run"]
    command += ["--dir", trained["export"], "--tag_set=serve", "--signature_def=serving_default"]
    subprocess.run([*command, "--input_exprs=seed=[7];label=[1]", "--outdir=out"], check=True)
    assert_images_close(np.load("out/image.npy"), sample_images(trained["run"], seeds=[7]))


def test_savedmodel_contains_no_variables(trained):
    assert not tf.saved_model.load(trained["export"]).signatures["png"].variables


@pytest.mark.parametrize("export_format", FORMATS)
def test_each_format_matches_sample_and_rejects_invalid_labels(trained, export_format):
    directory = export(trained["run"], format=export_format, truncation=0.5)
    serve, seeds = FORMATS[export_format].load(directory, "serving_default"), np.arange(-4, 9)
    expected = sample_images(trained["run"], seeds=seeds, truncation=0.5)
    assert_images_close(serve(seed=seeds, label=seeds % 3), expected)
    for label in (-1, 3, 2**32):
        with pytest.raises(Exception, match=r"(?i)label must|out of|gather"):
            serve(seed=seeds[:1], label=np.array([label]))
    card = (directory / "assets.extra/model_card.md").read_text(encoding="utf-8")
    assert r"\<script\>" in card and r"=1+1 \| \$x\_" in card and "truncation of 0.5" in card
    for path in filter(Path.is_file, directory.rglob("*")):
        assert str(Path(trained["run"]).parents[1]).encode() not in path.read_bytes()
        assert str(Path(ksd_tf.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.parametrize("export_format", FORMATS)
def test_style_export_truncates_in_w_and_is_ready_for_a_hub(export_format):
    directory = export(get_style_run(), format=export_format, truncation=0.6)
    expected = sample_images(get_style_run(), seeds=[7, 0], label="0", truncation=0.6)
    card = ModelCard.load(directory / "README.md")
    assert card.data.pipeline_tag == "unconditional-image-generation" and "gan" in card.data.tags
    with chdir(directory):
        exec(re.search("```python\n(.*?)```", card.text, re.DOTALL)[1], variables := {})
    assert_images_close(variables["image"], expected[:1])
    grid = Image.open(directory / re.search(r"!\[Samples\]\((.*)\)", card.text)[1])
    assert_images_close(np.asarray(grid)[:16, :32], expected[1])
    if export_format == "onnx":
        for path in (directory / "model.onnx", directory / "from_latent.onnx"):
            properties = {p.key: json.loads(p.value) for p in onnx.load(path).metadata_props}
            assert properties["class_names"] == STYLE_CLASS_NAMES
            assert tuple(properties["shape"]) == STYLE_SHAPE


@pytest.mark.parametrize("export_format", FORMATS)
def test_smaller_weight_types_shrink_the_file_and_report_their_error(export_format):
    expected = sample_images(get_wide_run(), count=32)
    sizes = []
    for weight_dtype, tolerance in (("float16", 0.1), ("int8", 2)):
        directory = export(get_wide_run(), format=export_format, weight_dtype=weight_dtype)
        serve = FORMATS[export_format].load(directory, "serving_default")
        errors = np.abs(serve(seed=np.arange(len(expected))) - expected)
        error = json.loads((directory / "assets.extra/ksd_tf.json").read_bytes())["error"]
        assert errors.mean() < tolerance and errors.max() <= error["max"]
        assert f"by {error['mean']:.2g} gray levels" in (directory / "README.md").read_text("utf-8")
        sizes.append(max(path.stat().st_size for path in directory.glob("*model.*")))
    assert error["mean"] == pytest.approx(errors.mean(), rel=0.5) and errors.any()
    float32_size = sum(w.nbytes for w in ksd_tf.load_run(get_wide_run()).generator.get_weights())
    assert sizes[0] < float32_size and sizes[1] < 0.75 * sizes[0]


@pytest.mark.parametrize(("weight_dtype", "tolerance"), [("float16", 2**-11), ("int8", 1 / 254)])
def test_quantization_error_is_relative_to_each_channel(weight_dtype, tolerance):
    kernel = np.random.default_rng(0).normal(size=(3, 3, 32, 8)) * np.logspace(4, 7, 32)[:, None]
    kernel[:, :, 5] = 0
    values, scales = quantize_array(np.float32(kernel), weight_dtype)
    errors, peaks = (np.abs(x).max(axis=(0, 1, 3)) for x in (values * scales - kernel, kernel))
    assert values.dtype == weight_dtype and (errors <= 1.001 * tolerance * peaks).all()


@pytest.mark.parametrize("weight_dtype", ["float32", "int8"])
def test_an_export_that_differs_is_never_published(trained, monkeypatch, weight_dtype):
    def serve_black(label, **_):
        return np.zeros((len(label), 16, 16, 3), np.uint8)

    broken = FORMATS["savedmodel"]._replace(write=lambda *_: None, load=lambda *_: serve_black)
    monkeypatch.setitem(FORMATS, "savedmodel", broken)
    with pytest.raises(RunError, match="not published"):
        export(trained["run"], weight_dtype=weight_dtype)
    assert not list(Path("models").iterdir())


def test_versions_and_cleanup_follow_the_content(trained, monkeypatch):
    def require_writable_handle(descriptor, fsync=os.fsync):  # as Windows does
        os.write(descriptor, b"")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", require_writable_handle)
    run = shutil.copytree(trained["run"], "run", ignore=shutil.ignore_patterns("results"))
    for name in (".notes.partial", f".{'a' * 16}.partial"):
        Path("models", name).mkdir(parents=True)
    assert export(run) == export(run) == Path("models/1")
    assert sorted(os.listdir("models")) == [".notes.partial", "1"]

    model = ksd_tf.load_run(run)
    for weights_hash, count in (("0" * 64, 111), (model.weights_hash, 222)):
        audit = {"step": model.step, "count": count, "flagged": []}
        model.run.add_result("audit", weights_hash, str(model.step), audit)
    readme = (export(run) / "README.md").read_text(encoding="utf-8")
    assert "0 of 222 samples" in readme and "of 111" not in readme and Path("models/2").exists()


def test_model_card_names_the_backbone_and_the_intensity_window(trained):
    metadata = json.loads(Path(trained["export"], "assets.extra/ksd_tf.json").read_bytes())
    plain = Path(trained["export"], "README.md").read_text(encoding="utf-8")
    metadata["settings"]["feature_discriminator"] = "resnet18"
    metadata["preprocessing"] |= {"intensity_window": "12,4095", "intensity_type": "integer"}
    write_model_card(Path(), metadata, np.zeros((1, 16, 16, 3), np.uint8))
    for expected in ("backbone timm/resnet18.a1_in1k", "12 and 4095 to the gray levels"):
        assert expected in Path("README.md").read_text(encoding="utf-8")
    assert "backbone" not in plain and "intensity window" not in plain

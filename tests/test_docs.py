"""The manual's examples, and the files of each released format, keep working."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ksd_tf
from ksd_tf.config.resolve import read_config
from ksd_tf.errors import RunError
from ksd_tf.export.formats import FORMATS
from ksd_tf.networks import latents_from_seeds
from tests.documented_commands import PAGES, ROOT, read_code_blocks

RELEASED = sorted((ROOT / "tests/fixtures").glob("format-*"))


def read_examples(page_name, language="python"):
    return read_code_blocks(ROOT / "docs" / page_name, language)


def run_example(code):
    exec(code, names := {})
    return names


def test_python_examples_run(train_eagerly):
    *_, last = map(run_example, read_examples("python.md"))
    assert last["samples"].shape == (4, 16, 16, 1) and int(last["gan"].step) == 8


def test_serving_clients_match_sample():
    shutil.copytree(RELEASED[-1] / "run", "my-run")
    for kind in FORMATS:
        ksd_tf.export_run("my-run", format=kind, export_dir="saved_models/my-run")
    expected = np.load(RELEASED[-1] / "samples.npz")["images"][7:8].astype(int)
    errors = [
        np.abs(run_example(code)["image"] - expected).max() for code in read_examples("serving.md")
    ]
    assert len(errors) == 3 and max(errors) <= 1


@given(st.integers(-(2**63), 2**63 - 1))
def test_latents_follow_the_documented_formula(seed):
    expected = run_example(*read_examples("serving.md", "py"))["latent"](seed, 8)
    np.testing.assert_allclose(latents_from_seeds(np.array([seed]), 8)[0], expected, atol=1e-5)


def test_latents_match_the_documented_vectors():
    rows = re.findall(
        r"^\| (-?\d+) \| (.*) \|$", (ROOT / "docs/serving.md").read_text("utf-8"), re.MULTILINE
    )
    actual = latents_from_seeds(np.array([int(seed) for seed, _ in rows]), 3)
    np.testing.assert_allclose(actual, [json.loads(f"[{values}]") for _, values in rows], atol=1e-5)


def test_reference_is_current(unload_plugins):
    generate_reference = runpy.run_path(ROOT / "docs/generate_reference.py")["generate_reference"]
    actual = (ROOT / "docs/reference.md").read_text("utf-8")
    assert actual == generate_reference(), "Run `python docs/generate_reference.py`."


def test_documentation_links_resolve():
    for page in PAGES:
        prose = re.sub("```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, target, anchor)


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.name)
def test_released_run_search_and_export_open_and_resume(released):
    shutil.copytree(released, ".", dirs_exist_ok=True)
    expected = np.load("samples.npz")["images"].astype(int)
    served = FORMATS["savedmodel"].load(Path("export/1"), "serving_default")(seed=np.arange(8))
    ksd_tf.sample("run", count=8, out="now.npz")
    assert np.abs([served, np.load("now.npz")["images"]] - expected).max() <= 1
    assert ksd_tf.train(out="run", steps=12)["steps"] == 12

    best = read_config(Path("search/best.yaml"))
    finished = set(Path("search/results").iterdir())
    ksd_tf.tune("search.yaml")
    assert best.items() <= read_config(Path("search/best.yaml")).items()
    assert set(Path("search/results").iterdir()) == finished


def test_newer_format_is_rejected_with_its_version():
    record = Path(shutil.copytree(RELEASED[-1] / "run", "run"), "run.json")
    record.write_text(json.dumps(json.loads(record.read_text("utf-8")) | {"format_version": 99}))
    with pytest.raises(RunError, match="format version 99"):
        ksd_tf.sample("run")

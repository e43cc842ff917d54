import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ksd_tf
from ksd_tf.commands import report
from ksd_tf.errors import DataError
from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset
from ksd_tf.reports import text
from ksd_tf.reports.pages import render_template
from tests.serving_helpers import open_browser


@pytest.fixture(scope="module")
def report_path(trained, tmp_path_factory):
    run = shutil.copytree(trained["run"], tmp_path_factory.mktemp("report") / "run <img src=x>")
    ksd_tf.evaluate(run, count=100, features="builtin")
    ksd_tf.audit(run, count=50)
    return run / "report.html"


def rewrite_report(run):
    model = ksd_tf.load_run(run)
    report.write_report(model, load_run_dataset(model.run, None, "--train")[0])
    return model.run.report.read_text(encoding="utf-8")


def test_report_is_complete_and_self_contained(report_path):
    content = report_path.read_text(encoding="utf-8")
    for expected in ("Fréchet distance", "100 fake against 190 real", "flagged 0 of 50", "Step 30"):
        assert expected in content
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', content))


def test_report_fits_a_phone_and_escapes_names(report_path):
    with open_browser() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 640})
        page.goto(report_path.as_uri())
        widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
        assert len(widths) >= 10 and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("script").count() == 0
        assert page.inner_text("h1") == "run <img src=x>"
        assert "<script>alert(1)</script>" in page.text_content("body")


def test_cached_figures_equal_new_ones_and_belong_to_their_weights(report_path, monkeypatch):
    run = shutil.copytree(report_path.parent, "run")
    with monkeypatch.context() as patch:
        patch.delattr(report, "_create_figures")
        cached = rewrite_report(run)
    Path(run, report.FIGURE_CACHE).write_text("{corrupt")
    assert rewrite_report(run) == cached

    model = ksd_tf.load_run(run)
    weight = model.generator.trainable_weights[-1]
    weight.assign(weight + 0.5)
    report.write_report(model, load_run_dataset(model.run, None, "--train")[0])
    content = model.run.report.read_text(encoding="utf-8")
    assert "flagged 0 of 50" not in content and "100 fake against" not in content
    assert re.search('src="[^"]*"', content)[0] not in cached


def test_report_is_written_when_the_backbone_cannot_be_downloaded(trained, monkeypatch):
    def fail_to_download(_):
        raise DataError("Could not download the backbone.")

    run = shutil.copytree(trained["run"], "run", ignore=shutil.ignore_patterns(".report*"))
    monkeypatch.setattr(TrainedModel, "discriminator", property(fail_to_download))
    assert "The discriminator could not be run" in rewrite_report(run)
    assert not Path(run, report.FIGURE_CACHE).exists()  # so that the next report tries again


def test_large_grids_are_reduced_for_the_page():
    figure = report._create_grid_figure("", np.zeros((1024, 4096, 4), np.uint8))
    assert Image.open(io.BytesIO(figure.png)).size == (1024, 256)


def test_latex_table_has_one_column_for_each_header_cell():
    protocol = dict.fromkeys(["features", "weights", "resizing", "real", "split"], "x")
    protocol |= {"resolution": "32x16", "crop": 1, "fake_count": 1, "real_count": 1}
    values = {"table": [["a", "b", "c"]], "verdict": ""}
    table = render_template("table.tex", **values, protocol=protocol | {"background": "white"})
    assert r"\begin{tabular}{lrr}" in table and "composited over white" in table


def test_names_are_escaped_in_other_formats():
    assert text.escape_markdown("a|b\n*c* [d](e) f_g _h") == r"a\|b \*c\* \[d\](e) f_g \_h"
    assert text.escape_latex(r"\input{x}_5%") == r"\textbackslash{}input\{x\}\_5\%"
    assert [text.escape_csv_formula(value) for value in ("=1+1", "a", -1.0)] == ["'=1+1", "a", -1.0]
    assert text.escape_control_characters("a\x1b[2J") == r"a\x1b[2J"

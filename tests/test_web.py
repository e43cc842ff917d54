"""The example pages run the exports in Chromium, with the npm packages that they name."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ksd_tf
from tests.serving_helpers import (
    STYLE_CLASS_NAMES,
    assert_images_close,
    get_style_run,
    get_wide_run,
    open_browser,
    sample_images,
)

EXAMPLES = Path(__file__).parents[1] / "examples"
PACKAGE_URL = re.compile(r"https://cdn\.jsdelivr\.net/npm/(@?[^@\"]+)@([\d.]+)/([^\"]*)")
ORIGIN = "http://127.0.0.1/"  # never contacted: the test answers every request itself
# A canvas rounds the colors of translucent pixels, so keep the image that the page draws.
RECORD_IMAGE = """const draw = CanvasRenderingContext2D.prototype.putImageData;
CanvasRenderingContext2D.prototype.putImageData = function (image, x, y) {
    window.drawn = {shape: [1, image.height, image.width, 4], values: [...image.data]};
    draw.call(this, image, x, y);
};"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def node_modules(tmp_path_factory, browser):
    if not (npm := shutil.which("npm")):
        pytest.skip("npm is not on the PATH")
    text = "".join(path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*_web.html"))
    packages = {f"{name}@{version}" for name, version, _ in PACKAGE_URL.findall(text)}
    directory = tmp_path_factory.mktemp("npm")
    flags = ["--no-audit", "--no-fund", "--ignore-scripts", "--prefix", directory]
    subprocess.run([npm, "install", *flags, *packages], check=True, timeout=600)
    return directory / "node_modules"


@pytest.mark.parametrize("export_format", ["onnx", "litert"])
@pytest.mark.parametrize("is_style", [False, True], ids=["gray-int8", "style-float32"])
def test_example_page_draws_the_images_of_sample(browser, node_modules, export_format, is_style):
    run, weight_dtype = (get_style_run(), "float32") if is_style else (get_wide_run(), "int8")
    options = {"format": export_format, "weight_dtype": weight_dtype, "export_dir": "models"}
    result = ksd_tf.export_run(run, **options)
    directory = Path(result["export"])
    shutil.copy(EXAMPLES / f"{export_format}_web.html", directory / "index.html")

    def serve_file(route):
        package = PACKAGE_URL.fullmatch(url := route.request.url)
        path = node_modules / package[1] / package[3] if package else directory / url[len(ORIGIN) :]
        route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})

    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.route("**/*", serve_file)
    page.add_init_script(RECORD_IMAGE)
    page.goto(f"{ORIGIN}index.html")
    page.wait_for_function("document.querySelector('output').value != 'Loading…'")
    assert page.inner_text("output") == "Seed 0"
    if is_style:
        page.select_option("#label", label=STYLE_CLASS_NAMES[1])
    seeds = [7, -(2**40)]
    expected = sample_images(run, seeds=seeds, label="1" if is_style else None)
    for seed, image in zip(seeds, expected, strict=True):
        page.fill("#seed", str(seed))
        page.wait_for_function(f"document.querySelector('output').value == 'Seed {seed}'")
        drawn = page.evaluate("drawn")
        actual = np.reshape(drawn["values"], drawn["shape"])[0]
        if is_style:
            assert_images_close(actual, image)
        else:
            assert (actual[..., 3] == 255).all()
            assert np.abs(actual[..., :3] - image).mean() < 3 * result["export_error"]["mean"]
    page.close()

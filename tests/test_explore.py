"""The explore page, with one server process and one browser."""

import io
import os
import re
import shlex
import shutil
import signal
import socket
import sys
from base64 import b64decode
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

import ksd_tf
from ksd_tf.runs.run import lock_directory
from tests.helpers import spawn_command, wait_for_exit
from tests.serving_helpers import (
    STYLE_CLASS_NAMES,
    assert_images_close,
    get_style_run,
    open_browser,
)

expect.set_options(timeout=60_000)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`explore` on a run that a trainer has locked, and that has no checkpoint yet."""
    directory = tmp_path_factory.mktemp("explore")
    run = shutil.copytree(get_style_run(), directory / "run <b>'1")
    (run / "checkpoints").rename(directory / "checkpoints")
    (directory / "private.txt").write_text("private")
    with open_browser() as browser, lock_directory(run):
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
        process = spawn_command("explore", run, cwd=directory, env=environment)
        try:
            url, port = re.search(r"http://127\.0\.0\.1:(\d+)/", process.stderr.readline()).group(
                0, 1
            )
            page, events = browser.new_page(viewport={"width": 1100, "height": 900}), []
            page.on("request", lambda request: events.append(request.url))
            page.on("dialog", lambda dialog: events.append("dialog"))
            page.on(
                "console", lambda message: "Security" in message.text and events.append(message)
            )
            page.goto(url, timeout=120_000)
            yield SimpleNamespace(run=run, port=int(port), page=page, process=process)
            own_prefixes = (url, "data:", "blob:")
            assert [event for event in events if not str(event).startswith(own_prefixes)] == []
            if sys.platform != "win32":
                process.send_signal(signal.SIGINT)
                assert url in wait_for_exit(process)[0]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def explorer():
    return ksd_tf.Explorer(get_style_run())


@pytest.fixture
def page(server):
    """The page, after the run has its checkpoint."""
    if (pending := server.run.parent / "checkpoints").exists():
        pending.rename(server.run / "checkpoints")
        server.page.get_by_role("button", name="Load the latest checkpoint").click()
    expect(server.page.locator("#header")).to_contain_text("step 2")
    files = get_modification_times(server.run)
    yield server.page
    assert get_modification_times(server.run) == files


def select_tab(page, name):
    page.get_by_role("tab", name=name).click()


def set_slider(page, name, value):
    page.get_by_label(f"number input for {name}").fill(str(value))


def read_image(locator):
    content = b64decode(locator.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)))


def download_file(page, view):
    with page.expect_download() as download:
        view.locator("a.download").click()
    download.value.save_as(download.value.suggested_filename)
    return Path(download.value.suggested_filename)


def assert_command_repeats_view(cli, view, *expected_flags):
    """Wait for a command with `expected_flags`, run it, and compare its output with the view."""
    for flag in expected_flags:
        expect(view.locator(".command")).to_contain_text(flag)
    assert cli(*shlex.split(view.locator(".command").inner_text())[1:])[0] == 0
    shown = read_image(view.locator("img"))
    assert_images_close(shown, np.asarray(Image.open("image.png"), int))
    return shown


def test_a_live_run_shows_its_previews_and_then_its_curves(server):
    page, view = server.page, server.page.locator("#training-view")
    assert (server.run.parent / "checkpoints").exists()
    expect(page.locator("#header")).to_contain_text("has no checkpoint yet")
    select_tab(page, "Training")
    expect(view).to_contain_text("There is no checkpoint yet")
    Image.new("RGB", (8, 8)).save(server.run / "previews/step-0000001234.png")
    shutil.copytree(server.run.parent / "checkpoints", server.run / "checkpoints")
    expect(view).to_contain_text("Step 1,234")
    expect(view).to_contain_text("The latest checkpoint is at step 2")
    expect(view.get_by_alt_text("Fréchet distance")).to_be_visible()
    shutil.rmtree(server.run / "checkpoints")


def test_browsing_by_class_and_truncation(page, cli, explorer):
    select_tab(page, "Browse")
    view = page.locator("#browse-view")
    expect(view.locator(".command")).to_contain_text(STYLE_CLASS_NAMES[0])
    assert page.locator("#header h1").inner_text() == "run <b>'1"
    page.get_by_label("Class", exact=True).click()
    assert page.get_by_role("option").first.inner_text().endswith(STYLE_CLASS_NAMES[0])
    page.get_by_role("option", name=STYLE_CLASS_NAMES[1]).click()
    set_slider(page, "Truncation", 0.7)
    page.get_by_role("button", name="Next").click()
    shown = assert_command_repeats_view(cli, view, "{{7*7}} ${7*7}", "truncation=0.7", "seed=9")
    assert_images_close(shown[:16, :32], explorer.model.generate_images([9], 1, 0.7)[0])
    Path("image.png").unlink()
    np.testing.assert_array_equal(Image.open(download_file(page, view)), shown)


def test_editing_a_selected_seed_and_finding_its_nearest_training_image(page, cli):
    select_tab(page, "Browse")
    button = page.locator("#browse-view [data-seed]").nth(5)
    seed = button.get_attribute("data-seed")
    button.click()
    set_slider(page, "Direction 1", -2)
    shown = assert_command_repeats_view(cli, page.locator("#edit-view"), f"seeds={seed}", "1=-2")
    page.get_by_role("button", name="Nearest training images").click()
    left, right = np.hsplit(read_image(page.locator("#edit-details img")), 2)
    np.testing.assert_array_equal(left, shown)
    alphas = np.load(Path(get_style_run()).parent / "sprites.npz")["images"][..., 3]
    assert (alphas == right[..., 3]).all(axis=(1, 2)).any()


def test_blending_with_style_mixing_and_downloading_a_video(page, cli):
    select_tab(page, "Blend")
    page.get_by_label("Second seed").fill("9")
    set_slider(page, "Blend", 0.8)
    page.get_by_role("checkbox", name="2").check()
    flags = ("mix-seed=9", "mix-fraction=0.8", "mix-stages=2")
    assert_command_repeats_view(cli, page.locator("#blend-view"), *flags)
    page.get_by_role("button", name="Make a video").click()
    details = page.locator("#blend-details")
    with av.open(download_file(page, details)) as container:
        assert container.streams.video[0].frames == 120
    expect(details.locator(".command")).to_contain_text("--out=video.mp4")
    page.wait_for_function("document.querySelector('#blend-details video').videoWidth == 256")


def test_projecting_an_upload(page, cli, explorer):
    select_tab(page, "Project")
    view, file_input = page.locator("#project-view"), page.locator("input[type=file]")
    Path("notes.png").write_text("not an image")
    file_input.set_input_files("notes.png")
    expect(view.get_by_role("alert")).to_contain_text("notes.png")
    assert "ksd-tf-" not in view.inner_text()

    label = page.get_by_label("Class", exact=True).input_value()
    explorer.sample(seeds=[3], label=label, out="upload.png")
    file_input.set_input_files("upload.png")
    expect(view).to_contain_text("Mean error: 0.")
    assert download_file(page, view).name == "projection.npz"
    select_tab(page, "Edit")
    assert_command_repeats_view(cli, page.locator("#edit-view"), "--latents=projection.npz")


def test_server_listens_on_loopback_and_serves_only_the_page(server):
    def get_status(path, **headers):
        connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status

    connections = psutil.Process(server.process.pid).net_connections()
    addresses = {address.ip for c in connections for address in (c.laddr, c.raddr) if address}
    assert addresses == {"127.0.0.1"}
    assert get_status("/config") == 200
    assert get_status("/gradio_api/file=private.txt") == 403
    assert get_status("/config", Host="other.invalid") == 403
    assert get_status("/config", Origin="http://other.invalid") == 403


def test_explore_reports_a_port_in_use_and_a_missing_extra(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        exit_status, _, stderr = cli(
            "explore", get_style_run(), "--port", listener.getsockname()[1]
        )
    assert exit_status == 1 and "Choose another --port" in stderr
    monkeypatch.setattr("ksd_tf.explore.command.find_spec", lambda _: None)
    exit_status, _, stderr = cli("explore", get_style_run())
    assert exit_status == 1 and "[explore]" in stderr

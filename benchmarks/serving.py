"""Time sampling, projection, the explore page and the exports of a run.

Run it on a small and on a large generator. The targets for `project` and `slider` are for 64 px.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import ksd_tf
from benchmarks.common import (
    KSD_TF,
    enter_scratch_directory,
    measure_best_seconds,
    print_table_row,
    print_target_result,
    run_command,
)
from ksd_tf.runtime.process import load_tensorflow

LARGE_BATCH_PIXELS, PROJECTED_COUNT, SLIDER_MOVE_COUNT = 2**18, 16, 20
SAMPLE_CASES = {
    "64 PNG files": {"out": "pngs"},
    "Grid with a direction": {"out": "grid.png", "count": 16, "directions": "0=2"},
    "8 s MP4": {"out": "video.mp4"},
    "8 s GIF": {"out": "video.gif"},
    "8 s WebP": {"out": "video.webp"},
}
SLIDERS = (("Browse", "Truncation", "truncation"), ("Edit", "Direction 0", "directions=0"))
# Sets a slider, and resolves with the milliseconds until the new image is decoded.
MOVE_SLIDER = """([slider, view, flag, value]) => new Promise((resolve) => {
    const start = performance.now();
    new MutationObserver(async (_, observer) => {
        if (!view.textContent.includes(`${flag}=${value} `)) return;
        observer.disconnect();
        await view.querySelector('img').decode();
        resolve(performance.now() - start);
    }).observe(view, {subtree: true, childList: true, characterData: true, attributes: true});
    slider.value = value;
    slider.dispatchEvent(new Event('input', {bubbles: true}));
})"""


def format_flags(options: dict[str, object]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def time_call(function) -> tuple[object, str]:
    """Return the result of `function`, and its wall and CPU seconds as text."""
    start, cpu_start = time.perf_counter(), get_cpu_seconds()
    result = function()
    return result, f"{time.perf_counter() - start:.2f} ({get_cpu_seconds() - cpu_start:.2f})"


def benchmark_sample(run: Path) -> None:
    explorer = ksd_tf.Explorer(run)
    explorer.generate_images(count=2)
    print_table_row(["`sample`", "Command, s (CPU s)", "Loaded `Explorer`, s (CPU s)"])
    for name, options in SAMPLE_CASES.items():
        _, command_time = time_call(partial(run_command, "sample", run, *format_flags(options)))
        print_table_row([name, command_time, time_call(partial(explorer.sample, **options))[1]])


def benchmark_memory(run: Path) -> None:
    for suffix in ("mp4", "gif", "webp"):
        short, long = (
            run_command("sample", run, f"--out=x.{suffix}", f"--seconds={seconds}", "--fps=20")
            for seconds in (70, 280)
        )
        figures = f"{short.owned_gb:.3f} GB at 1,400 frames, {long.owned_gb:.3f} GB at 5,600"
        print_target_result(f"Flat {suffix} memory", figures, long.owned_gb < 1.05 * short.owned_gb)


def benchmark_project(run: Path) -> None:
    explorer = ksd_tf.Explorer(run)
    explorer.sample(seed=1000, count=PROJECTED_COUNT, out="originals")
    measured, command_time = time_call(partial(run_command, "project", run, "originals"))
    error, worst = measured.result["mean_error"], max(measured.result["errors"])
    figures = f"{error:.2f} gray levels, worst image {worst:.2f}"
    print_target_result("`project` recovers samples to under 4 gray levels", figures, error < 4)
    figures = f"{command_time} s (CPU s); {time_call(partial(explorer.project, 'originals'))[1]}"
    name = f"`project` of {PROJECTED_COUNT} images in under 30 s"
    print_target_result(name, f"{figures} from a loaded `Explorer`", measured.seconds < 30)


def benchmark_slider(run: Path) -> None:
    from playwright.sync_api import sync_playwright

    def get_tree_cpu_seconds() -> float:
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(True))

    with (
        subprocess.Popen([*KSD_TF, "explore", run], stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as playwright,
    ):
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(300_000)
            page.goto(re.search(r"http://\S+", server.stderr.readline())[0])
            for tab, label, flag in SLIDERS:
                page.get_by_role("tab", name=tab).click()
                page.wait_for_selector(f"#{tab.lower()}-view img")
                slider = page.get_by_label(f"range slider for {label}").element_handle()
                view = page.query_selector(f"#{tab.lower()}-view")
                page.evaluate(MOVE_SLIDER, [slider, view, flag, 0.5])  # after the page has loaded
                cpu_start = get_tree_cpu_seconds()
                values = (0.25 + 0.5 * (index % 2) for index in range(SLIDER_MOVE_COUNT))
                latencies = [page.evaluate(MOVE_SLIDER, [slider, view, flag, x]) for x in values]
                cpu_ms = 1000 * (get_tree_cpu_seconds() - cpu_start) / SLIDER_MOVE_COUNT
                median = statistics.median(latencies)
                figures = (
                    f"median {median:.0f} ms, fastest {min(latencies):.0f} ms, "
                    f"{cpu_ms:.0f} CPU ms in the server and the browser"
                )
                print_target_result(f"The {label} slider in under 100 ms", figures, median < 100)
        finally:
            server.terminate()


def benchmark_exports(run: Path) -> None:
    import tensorflow as tf

    from ksd_tf.export.formats import FORMATS

    model, latencies = ksd_tf.load_run(run), {}
    batch_size = max(LARGE_BATCH_PIXELS // model.run.image_spec.pixel_count, 2)

    def time_inference(name: str, serve) -> list[float]:
        seconds = []
        for count in (1, batch_size):
            inputs = {"latent": model.sampler.latents(np.arange(count))}
            inputs |= {"label": np.zeros(count, np.int64)} if model.run.data.class_names else {}
            seconds.append(measure_best_seconds(partial(serve, **inputs), 50 if count == 1 else 3))
        latencies[name] = 1000 * seconds[0]
        return [latencies[name], round(batch_size / seconds[1])]

    def serve_stock(latent, label=None):
        return stock.serve(latent if label is None else [latent, np.int32(label)]).numpy()

    columns = ["Export, s (CPU s)", "MB", "Mean and max error", "ms at batch 1"]
    print_table_row(["Format", *columns, f"Images a second at batch {batch_size}"])
    model.generator.export("stock", verbose=False)
    stock = tf.saved_model.load("stock")
    print_table_row(["stock model.export", "", "", "", *time_inference("stock", serve_stock)])
    for format_name, export_format in FORMATS.items():
        for weight_dtype in ("float32", "float16", "int8"):
            options = {"format": format_name, "weight_dtype": weight_dtype, "export_dir": "models"}
            result, export_time = time_call(partial(ksd_tf.export_run, run, **options))
            directory, name = Path(result["export"]), f"{format_name} {weight_dtype}"
            megabytes = next(directory.glob("*model.*")).stat().st_size / 1e6
            error = "{mean:.2g}, {max}".format(**result["export_error"])
            speed = time_inference(name, export_format.load(directory, "from_latent"))
            print_table_row([name, export_time, megabytes, error, *speed])
        flags = format_flags({"format": format_name, "export_dir": "command-models"})
        command_time = time_call(partial(run_command, "export", run, *flags))[1]
        print_table_row([f"{format_name} float32, as a command", command_time, "", "", "", ""])
    ratio = latencies["stock"] / min(ms for name, ms in latencies.items() if "float32" in name)
    print_target_result("The best export 2x as fast at batch 1", f"{ratio:.1f}x", ratio >= 2)


BENCHMARKS = {
    "sample": benchmark_sample,
    "memory": benchmark_memory,
    "project": benchmark_project,
    "slider": benchmark_slider,
    "exports": benchmark_exports,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=lambda name: Path(name).resolve(), help="a run directory")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    arguments = parser.parse_args()
    load_tensorflow()
    for name in arguments.only:
        with enter_scratch_directory():
            BENCHMARKS[name](arguments.run)


if __name__ == "__main__":
    main()

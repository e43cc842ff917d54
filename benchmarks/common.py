"""Timing, peak memory and result lines for the benchmarks."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

KSD_TF = [sys.executable, "-m", "ksd_tf"]
PEERS = Path(__file__).parent / "peers"


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float  # resident, with mapped files
    owned_gb: float  # resident, without them
    output: str

    @property
    def result(self) -> Any:
        return json.loads(self.output.splitlines()[-1])


def measure_process(*command: object) -> Measurement:
    """Run `command` to its end, and exit with its standard error if it fails."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, peak, owned = time.monotonic(), 0, 0
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=err)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak, owned = max(peak, memory.rss), max(owned, memory.rss - memory.shared)
                process.wait(0.05)
        seconds = time.monotonic() - start
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{err.read()[-2000:]}")
        return Measurement(seconds, peak / 1e9, owned / 1e9, out.read())


def run_command(*arguments: object) -> Measurement:
    """Measure one ksd-tf command, whose JSON is in the `result`."""
    return measure_process(*KSD_TF, *arguments, "--json")


def measure_best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """Return the shortest time of `repeats` calls, which other processes have slowed least."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def print_target_result(name: str, figures: str, met: bool) -> None:
    print(f"{'met   ' if met else 'MISSED'}  {name}: {figures}", flush=True)


def print_table_row(cells: Sequence[object]) -> None:
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(text), "|", flush=True)


@contextmanager
def enter_scratch_directory(cold: bool = True) -> Iterator[None]:
    """Work in a new directory and, if `cold`, with an empty cache."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if cold:
            os.environ["KSD_TF_CACHE"] = f"{directory}/cache"
        yield

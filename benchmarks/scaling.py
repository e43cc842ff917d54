"""What a CPU can show of how training keeps a GPU busy and scales to many.

Each measurement runs in its own process, because TensorFlow fixes its devices on first use.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import ksd_tf
from benchmarks.common import enter_scratch_directory, print_target_result
from ksd_tf.commands.planning import plan_run, read_overrides
from ksd_tf.runtime.process import load_tensorflow

TINY = {"width": 4, "latent_size": 8, "outputs": 4, "batch_size": 8, "precision": "float32"}
TINY |= {"feature_discriminator": "none"}
TIMED_STEPS = 1000
PIPELINE_TARGETS = {32: 50_000, 256: 3_000}  # images a second, by resolution
PIPELINE_BYTES, PIPELINE_SECONDS = 2**27, 1.5
REPOSITORY = Path(__file__).resolve().parents[1]


def create_executor(devices=None, **settings):
    overrides, source = read_overrides(settings | {"out": "unused"})
    plan = plan_run(overrides, source=source)
    from ksd_tf.training.executor import TrainStepExecutor

    return TrainStepExecutor(plan.run, plan.images, devices or plan.devices, "float32")


def measure_host_milliseconds() -> float:
    """Return the CPU time a step of `train` spends outside the compiled call, between scores."""
    load_tensorflow()
    from ksd_tf.training.executor import TrainStepExecutor

    run_steps, calls = TrainStepExecutor.run_steps, []

    def record_call(executor, count):
        run_chunk = executor.compiled_step.run_chunk

        def time_chunk(*arguments):
            start = time.thread_time()
            rows = run_chunk(*arguments)
            calls[-1]["compiled"] += time.thread_time() - start
            return rows

        calls.append({"start": time.thread_time(), "count": count, "compiled": 0.0})
        executor.compiled_step.run_chunk = time_chunk
        try:
            return run_steps(executor, count)
        finally:
            executor.compiled_step.run_chunk = run_chunk

    with mock.patch.object(TrainStepExecutor, "run_steps", record_call):
        ksd_tf.train(**TINY, steps=1000, score_every=1000, stop_on_failure=False, out="run")
    *timed, last = calls[1:]
    outside = last["start"] - timed[0]["start"] - sum(call["compiled"] for call in timed)
    return 1000 * outside / sum(call["count"] for call in timed)


def measure_step_milliseconds() -> tuple[float, float]:
    """Return the elapsed and CPU time of a step on `digits`, alone or as a `TF_CONFIG` worker."""
    executor = create_executor()
    executor.compile()
    executor.run_steps(10)
    start, cpu_start, remaining = time.perf_counter(), time.process_time(), TIMED_STEPS
    while count := min(executor.steps_per_execution, remaining):
        executor.run_steps(count)
        remaining -= count
    scale = 1000 / TIMED_STEPS
    return scale * (time.perf_counter() - start), scale * (time.process_time() - cpu_start)


def measure_collectives() -> tuple[int, float]:
    """Return a conditional `style` step's collectives on 4 replicas, and its gradients' error."""
    settings = TINY | {"architecture": "style", "conditional": True, "simultaneous": False}
    settings |= {"r1": 1.0, "batch_size": 16}
    executors = [create_executor(**settings, replicas=count) for count in (4, 1)]
    import tensorflow as tf

    from ksd_tf.runtime.private_api import get_adam_moments

    gradients = []
    for executor in executors:
        executor.run_steps(1)  # after which Adam's first moment is a multiple of the gradient
        gan = executor.gan
        pairs = [(gan.generator_optimizer, w) for w in gan.generator.trainable_weights]
        pairs += [(gan.discriminator_optimizer, w) for w in gan.discriminator.trainable_weights]
        gradients.append(np.concat([get_adam_moments(*p)[0].numpy().ravel() for p in pairs]))
    offsets = [tf.constant(0, "int64")] * 2
    function = executors[0].compiled_step.run_chunk.get_concrete_function(
        executors[0].pipeline.get_chunks(0), *offsets
    )
    bodies = function.graph.as_graph_def().library.function
    count = sum(node.op.startswith("Collective") for body in bodies for node in body.node_def)
    error = np.linalg.norm(gradients[0] - gradients[1]) / np.linalg.norm(gradients[1])
    return count // 4, float(error)


def measure_pipeline_rates() -> dict[int, float]:
    """Return images a CPU-second by resolution: streamed from a file, shuffled and flipped."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    load_tensorflow()
    import tensorflow as tf

    from ksd_tf.data.image_dataset import ImageDataset
    from ksd_tf.data.pipeline import InputPipeline, load_batch

    @tf.function(autograph=False)
    def load_chunk(chunk):
        def load_step(offset, total):  # the step would receive the whole batch
            images = load_batch(chunk, offset, channels=3, mirror=True)[0]
            return offset + 1, total + tf.cast(images[-1, -1, -1, -1], "int32")

        count = chunk.indices.shape[0]
        return tf.while_loop(lambda offset, _: offset < count, load_step, (0, 0))

    rates = {}
    for resolution in PIPELINE_TARGETS:
        shape = (PIPELINE_BYTES // (3 * resolution**2), resolution, resolution, 3)
        np.save(f"{resolution}.npy", np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        dataset = ImageDataset.from_array(np.load(f"{resolution}.npy", "r"))
        pipeline = InputPipeline(dataset, 64, max_resident_bytes=0)
        load_chunk(*pipeline.get_chunks(0))
        start, chunk_count = time.process_time(), 0
        while (seconds := time.process_time() - start) < PIPELINE_SECONDS:
            chunk_count += 1
            load_chunk(*pipeline.get_chunks(chunk_count))
        rates[resolution] = chunk_count * pipeline.chunk_steps * 64 / seconds
    return rates


def count_compilations() -> tuple[int, int]:
    """Return how often XLA compiles the step in a run, and in a search over σ and the bounds."""
    os.environ["XLA_FLAGS"] = "--xla_dump_to=dump --xla_dump_hlo_module_re=.*run_chunk.*"
    load_tensorflow()
    from ksd_tf.runtime import devices

    def count_modules() -> int:
        return len(list(Path("dump").glob("*.before_optimizations.txt")))

    forced = replace(devices.initialize_devices(), force_xla=True)
    with mock.patch.object(devices, "initialize_devices", return_value=forced):
        ksd_tf.train(**TINY, steps=30, score_every=7, out="run")
        run_count = count_modules()
        ksd_tf.tune(**TINY, steps=5, trials=3, finalists=1, seeds=[2], count=100, out="search")
    return run_count, count_modules() - run_count


def start_measurement(function, **environment: str) -> subprocess.Popen:
    code = f"import json, benchmarks.scaling as s; print(json.dumps(s.{function.__name__}()))"
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)} | environment
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def wait_for_result(process: subprocess.Popen):
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{process.args} failed.")
    return json.loads(output.splitlines()[-1])


def run_measurement(function):
    return wait_for_result(start_measurement(function))


def check_host() -> None:
    milliseconds = run_measurement(measure_host_milliseconds)
    name = "Under 0.05 ms a step outside the compiled call"
    print_target_result(name, f"{milliseconds:.3f} ms", milliseconds < 0.05)


def check_workers() -> None:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2))
    workers = [
        start_measurement(measure_step_milliseconds, TF_CONFIG=json.dumps(c)) for c in configs
    ]
    two, two_cpu = max(map(wait_for_result, workers))
    one, one_cpu = run_measurement(measure_step_milliseconds)
    figures = f"{two:.1f} against {one:.1f} ms, {two / one:.1f}x"
    figures += f" (CPU time of each process: {two_cpu:.1f} against {one_cpu:.1f} ms)"
    print_target_result("Two workers within 3x one process's step", figures, two <= 3 * one)


def check_collectives() -> None:
    count, error = run_measurement(measure_collectives)
    name = "At most 6 collectives on 4 replicas, with equal gradients"
    print_target_result(
        name, f"{count}, relative error {error:.0e}", 0 < count <= 6 and error < 1e-4
    )


def check_pipeline() -> None:
    rates = run_measurement(measure_pipeline_rates)
    for (resolution, target), rate in zip(PIPELINE_TARGETS.items(), rates.values(), strict=True):
        name = f"{target:,} images a second at {resolution} px on one core"
        print_target_result(name, f"{rate:,.0f}", rate >= target)


def check_compilations() -> None:
    for name, count in zip(("run", "search"), run_measurement(count_compilations), strict=True):
        print_target_result(f"One compilation of the step in a {name}", str(count), count == 1)


def main() -> None:
    functions = (check_host, check_workers, check_collectives, check_pipeline, check_compilations)
    checks = {function.__name__.removeprefix("check_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=list(checks), help="Default: all.")
    for name in parser.parse_args().checks or checks:
        with enter_scratch_directory():
            checks[name]()


if __name__ == "__main__":
    main()

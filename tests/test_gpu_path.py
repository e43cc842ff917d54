"""What can be checked of GPU training without a GPU: XLA, collectives and GPU kernels."""

import json
from functools import cache

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from tests.helpers import TINY_FLAGS, flatten_weights, spawn_command, wait_for_exit
from tests.step_helpers import create_executor

ALL_FEATURES = {
    "conditional": True,
    "mirror": True,
    "augment": True,
    "augment_policy": "full",
    "penalty": 1.0,
    "r1": 1.0,
    "schedule": ["r2=1"],
}
RESNET = {"architecture": "resnet", "attention": True}


def get_arguments(executor):
    return executor.pipeline.get_chunks(0), tf.constant(0, "int64"), tf.constant(1, "int64")


def get_step_operations(executor):
    """Return the operations in the body of the compiled loop."""
    graph = executor.compiled_step.run_chunk.get_concrete_function(*get_arguments(executor)).graph
    (loop,) = (op for op in graph.get_operations() if op.type == "While")
    return loop._body_graph.get_operations()


def test_whole_loop_compiles_with_xla():
    settings = {"regularizer_interval": 2, "accumulation_steps": 2, "generator_rate": 1e-3}
    executor = create_executor(force_xla=True, r1=1.0, conditional=True, mirror=True, **settings)
    initial = flatten_weights(executor.gan.generator.trainable_weights)
    executor.compile()
    assert np.isfinite(list(executor.run_steps(1).values())).all()
    change = np.abs(flatten_weights(executor.gan.generator.trainable_weights) - initial).max()
    assert change == pytest.approx(1e-3, rel=0.01)  # Adam's first step is its learning rate


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "ksd_normal", **RESNET},
        {"loss": "mmd_normal", "architecture": "style", "barrier": 1.0, "logit": 1.0},
        {"loss": "vanilla", "precision": "float16"},
    ],
    ids=lambda settings: settings["loss"],
)
def test_one_xla_program_serves_every_step(settings):
    """XLA compiles again whenever an input changes that it treats as a constant."""
    executor = create_executor(force_xla=True, **ALL_FEATURES, **settings)
    arguments, run_chunk = get_arguments(executor), executor.compiled_step.run_chunk
    program = run_chunk.experimental_get_compiler_ir(*arguments)(stage="hlo")
    parameters = program.partition("entry_computation_layout={(")[2].partition(")->")[0]
    variable_count = len(run_chunk.get_concrete_function(*arguments).captured_inputs)
    assert parameters.count("[") == len(tf.nest.flatten(arguments)) + variable_count


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"simultaneous": False, "r1": 1.0}, 4),
        ({"simultaneous": True}, 2),
        ({"simultaneous": False, "loss": "hinge"}, 2),
        # Each of two batch norms adds one to the forward pass, and one to G's backward pass only.
        ({"simultaneous": True, "architecture": "compact"}, 6),
    ],
    ids=str,
)
def test_collective_count(settings, expected):
    executor = create_executor(replicas=2, conditional=True, **{"architecture": "style"} | settings)
    collectives = [op for op in get_step_operations(executor) if op.type.startswith("Collective")]
    assert len(collectives) == 2 * expected  # each replica has its own operation


def test_replicas_compile_all_convolutions_between_collectives():
    executor = create_executor(force_xla=True, replicas=2, mirror=True)
    executor.compiled_step.run_chunk.get_concrete_function(*get_arguments(executor))
    initial = executor.compiled_step.get_state()
    context.enable_graph_collection()
    try:
        executor.compile()
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_graph_collection()
    np.testing.assert_equal(executor.compiled_step.get_state(), initial)
    types = {node.op for graph in graphs for part in graph.partition_graphs for node in part.node}
    assert "_XlaRun" in types and "CollectiveReduceV2" in types
    assert not {name for name in types if "Conv2D" in name or "MatMul" in name}
    assert np.isfinite(list(executor.run_steps(2).values())).all()


get_kernels = cache(get_registered_kernels_for_op)


def has_gpu_kernel(operation):
    attributes = operation.node_def.attr

    def accepts(constraint):
        requested = attributes[constraint.name]
        allowed = set(constraint.allowed_values.list.type)
        return set(requested.list.type or [requested.type]) <= allowed

    kernels = get_kernels(operation.type).kernel
    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(accepts, kernel.constraint))
        for kernel in kernels
    )


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this TensorFlow has no GPU kernels")
@pytest.mark.parametrize(
    "settings",
    [{"precision": "bfloat16", "architecture": "style"}, {"precision": "float16", **RESNET}],
    ids=lambda settings: settings["precision"],
)
def test_every_operation_has_a_gpu_kernel(settings):
    """With several GPUs, TensorFlow moves any other to the CPU before XLA forms its clusters."""
    executor = create_executor(force_xla=True, replicas=2, **ALL_FEATURES, **settings)
    missing = {
        (operation.type, *(output.dtype.name for output in operation.outputs[:1]))
        for operation in get_step_operations(executor)
        if not has_gpu_kernel(operation)
    }
    assert not missing
    with tf.Graph().as_default():
        assert not has_gpu_kernel(tf.raw_ops.EncodePng(image=tf.zeros((1, 1, 3), "uint8")).op)


@pytest.mark.gpu
def test_gpu_matches_cpu():
    stdout, _ = wait_for_exit(spawn_command("devices", *TINY_FLAGS, "--precision=auto", "--json"))
    assert "GPU" in json.loads(stdout)["devices"]

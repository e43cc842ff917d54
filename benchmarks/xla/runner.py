"""Compile an exported program with JAX, and train with it."""

import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from benchmarks.xla.archive import Program

MAX_STEPS_PER_CALL = 256
SECONDS_PER_CALL = 0.25  # as in the product

jax.config.update("jax_enable_x64", True)  # the step counters are int64
_module_primitive = Primitive("stablehlo_module")
_module_primitive.multiple_results = True
_module_primitive.def_abstract_eval(lambda *operands, source, result_types: result_types)


def _inline_module(context, *operands, source, result_types):
    module, parent = ir.Module.parse(source), context.module_context
    main_type = ir.SymbolTable(module.operation)["main"].type
    # TensorFlow also passes each variable's buffer, which the module overwrites with the state.
    placeholders = []
    for tensor_type in main_type.inputs[len(operands) :]:
        scalar_type = tensor_type.element_type
        attribute = ir.FloatAttr if isinstance(scalar_type, ir.FloatType) else ir.IntegerAttr
        zeros = ir.DenseElementsAttr.get_splat(tensor_type, attribute.get(scalar_type, 0))
        placeholders.append(stablehlo.constant(zeros))
    symbol = mlir.merge_mlir_modules(parent.module, "step", module, dst_symtab=parent.symbol_table)
    results = func.CallOp(main_type.results, symbol, [*operands, *placeholders]).results
    if isinstance(main_type.results[0], ir.TupleType):
        return [stablehlo.get_tuple_element(results[0], i) for i in range(len(result_types))]
    return list(results)[: len(result_types)]


mlir.register_lowering(_module_primitive, _inline_module)


def call_module(
    source: str, state: Sequence, inputs: Sequence, output_shape: Sequence[int], output_dtype: str
) -> tuple[list[jax.Array], jax.Array]:
    """Call one of a `Program`'s modules inside `jax.jit`, and return (new state, output)."""
    types = [*((x.shape, x.dtype) for x in state), (tuple(output_shape), np.dtype(output_dtype))]
    result_types = tuple(jax.core.ShapedArray(*pair) for pair in types)
    results = _module_primitive.bind(*state, *inputs, source=source, result_types=result_types)
    return results[:-1], results[-1]


class Runner:
    """Trains as the product does on one GPU: resident data, and many steps in one XLA loop.

    Args:
        program: The exported step.
        state: Its initial state.
        images: uint8 (N, H, W, C), on the device.
        labels: int32 (N,), on the device.

    Attributes:
        step: Steps so far.
        seconds: Their duration, without compilation.
    """

    def __init__(
        self, program: Program, state: Sequence[np.ndarray], images: jax.Array, labels: jax.Array
    ) -> None:
        if list(images.shape[1:]) != program.batch_shape[1:]:
            raise ValueError(f"Expected images of {program.batch_shape[1:]}; got {images.shape}.")
        self.program, self.state = program, [jnp.asarray(value) for value in state]
        self.step, self.seconds = 0, 0.0
        self._data, self._rng = (images, labels), np.random.default_rng(0)
        self._pending_indices = np.empty(0, np.int32)
        self._call_size = 1
        self._train = jax.jit(self._run_steps, donate_argnums=0)
        self._generate = jax.jit(self._generate_images)
        # Compile both now, and load their kernels, so that no timed call does.
        order = np.zeros((MAX_STEPS_PER_CALL, program.batch_shape[0]), np.int32)
        copy = [jnp.copy(value) for value in self.state]
        self._train = self._train.lower(copy, self._data, order, order > 0, np.int32(1)).compile()
        jax.block_until_ready(self._train(copy, self._data, order, order > 0, np.int32(1)))
        next(self.generate_batches(1))

    def run_batches(self, indices: np.ndarray, flips: np.ndarray) -> np.ndarray:
        """Take a step for each row of `indices` and `flips`, and return (steps, statistics)."""
        count = len(indices)
        padded = (np.resize(x, (MAX_STEPS_PER_CALL, x.shape[1])) for x in (indices, flips))
        self.state, statistics = self._train(self.state, self._data, *padded, np.int32(count))
        self.step += count
        return np.asarray(statistics)[:count]

    def train_until(self, max_steps: float, max_seconds: float) -> np.ndarray | None:
        """Train to either total. Return the last call's mean statistics, or None if none ran."""
        statistics = None
        while self.step < max_steps and self.seconds < max_seconds:
            start, count = time.perf_counter(), int(min(self._call_size, max_steps - self.step))
            indices = self._take_indices(count)
            flips = self._rng.random(indices.shape) < 0.5 * self.program.mirror
            statistics = self.run_batches(indices, flips).mean(axis=0)
            self.seconds += (seconds := time.perf_counter() - start)
            self._call_size = np.clip(count * SECONDS_PER_CALL // seconds, 1, MAX_STEPS_PER_CALL)
            if not np.isfinite(statistics[0]):
                break
        return statistics

    def generate_batches(self, count: int) -> Iterator[jax.Array]:
        """Yield batches of uint8 images, from the same latents each time, up to `count` or more."""
        rng, shape = np.random.default_rng(1), self.program.latent_shape
        for _ in range(0, count, shape[0]):
            labels = rng.choice(np.asarray(self._data[1]), shape[0])
            yield self._generate(self.state, rng.standard_normal(shape, np.float32), labels)

    def _take_indices(self, step_count: int) -> np.ndarray:
        size, epoch_size = step_count * self.program.batch_shape[0], len(self._data[0])
        epoch_count = -((len(self._pending_indices) - size) // epoch_size)
        epochs = [self._rng.permutation(epoch_size) for _ in range(epoch_count)]
        indices = np.concatenate([self._pending_indices, *epochs], dtype=np.int32)
        self._pending_indices = indices[size:]
        return indices[:size].reshape(step_count, -1)

    def _run_steps(self, state, data, indices, flips, count):
        program, (images, labels) = self.program, data

        def run_step(offset, carry):
            state, rows = carry
            batch = images[indices[offset]]
            batch = jnp.where(flips[offset][:, None, None, None], batch[:, :, ::-1], batch)
            inputs = [batch, labels[indices[offset]]][: 1 + bool(program.num_classes)]
            state, row = call_module(program.train_step, state, inputs, rows.shape[1:], "float32")
            return state, rows.at[offset].set(row)

        rows = jnp.zeros((len(indices), len(program.statistics)), "float32")
        return jax.lax.fori_loop(0, count, run_step, (state, rows))

    def _generate_images(self, state, latents, labels):
        program = self.program
        inputs = [latents, labels][: 1 + bool(program.num_classes)]
        shape = (len(latents), *program.batch_shape[1:])
        return call_module(program.generate_images, state, inputs, shape, "uint8")[1]

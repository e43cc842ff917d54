"""Lower training steps to StableHLO, and pack their dataset, for `benchmarks.xla.replay`.

    python -m benchmarks.xla.export replay --dataset cifar100 \\
        paper:preset=paper vanilla:preset=paper,loss=vanilla gpu:preset=gpu

It needs no GPU. Run it again on the same directory and dataset to add programs.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

from benchmarks.xla import archive
from ksd_tf.commands.planning import Plan, plan_run
from ksd_tf.config.defaults import Values, parse_yaml
from ksd_tf.config.resolve import validate_overrides
from ksd_tf.runtime.process import load_tensorflow

load_tensorflow()

import tensorflow as tf  # noqa: E402

from ksd_tf.networks.sampler import pack_inputs, to_uint8  # noqa: E402
from ksd_tf.pretrained import weights  # noqa: E402
from ksd_tf.pretrained.operations import fold_batch_norm  # noqa: E402
from ksd_tf.runs.run import Run  # noqa: E402
from ksd_tf.runtime.devices import Devices  # noqa: E402
from ksd_tf.training.builders import create_initial_gan, get_state_variables  # noqa: E402
from ksd_tf.training.gan import GAN  # noqa: E402
from ksd_tf.training.statistics import STATISTICS  # noqa: E402

# The trainer's callbacks do not run, so nothing reads a validation split.
REPLAY_SETTINGS = {"precision": "bfloat16", "hold_out": False, "accumulation_steps": 1}
SAMPLE_BATCH_SIZE = 250


@contextmanager
def emulate_gpu() -> Iterator[None]:
    """Select the defaults and the code paths of a machine with one GPU."""
    gpus = (tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU"),)
    devices = Devices(tf.distribute.get_strategy(), gpus)
    with (
        mock.patch("ksd_tf.runtime.devices.initialize_devices", return_value=devices),
        mock.patch("tensorflow.config.get_visible_devices", return_value=gpus),
    ):
        yield


def lower_function(function: Callable, variables: Sequence, inputs: Sequence[tf.Tensor]) -> str:
    """Return the StableHLO of (*state, *inputs) -> (*state, function(*inputs))."""

    def run_with_state(state: list[tf.Tensor], *arguments: tf.Tensor) -> list[tf.Tensor]:
        for variable, value in zip(variables, state, strict=True):
            variable.assign(value)
        output = function(*arguments)
        return [*map(tf.convert_to_tensor, variables), output]

    compiled = tf.function(run_with_state, jit_compile=True, autograph=False)
    state = [tf.convert_to_tensor(variable) for variable in variables]
    captured = compiled.get_concrete_function(state, *inputs).captured_inputs
    if unknown := set(map(id, captured)) - {id(variable.handle) for variable in variables}:
        raise ValueError(f"The step captures {len(unknown)} tensors that are not in its state.")
    return compiled.experimental_get_compiler_ir(state, *inputs)(stage="stablehlo")


def get_variables(gan: GAN) -> list:
    """Return every variable that a step reads, each once."""
    variables = [*get_state_variables(gan), *gan.hyperparameters.variables.values()]
    return list({id(variable): variable for variable in variables}.values())


def export_program(path: Path, run: Run, gan: GAN, is_exact: bool = False) -> None:
    """Write the step of `gan`. Unless `is_exact`, large random weights are stored as quantiles."""
    settings, variables = run.settings, get_variables(gan)
    num_classes = len(run.data.class_names)

    def create_inputs(shape: list[int], dtype: str) -> list[tf.Tensor]:
        return [tf.zeros(shape, dtype), *[tf.zeros(shape[:1], "int32")] * bool(num_classes)]

    def run_step(*batch: tf.Tensor) -> tf.Tensor:
        statistics = gan.run_step(batch)
        return tf.stack([statistics[name] for name in STATISTICS])

    def generate_images(latents: tf.Tensor, labels: tf.Tensor | None = None) -> tf.Tensor:
        for weight, ema in zip(gan.generator.trainable_weights, gan.ema_weights, strict=True):
            weight.assign(ema)
        # Batch norm uses this batch's statistics, in place of those that `EMAGenerator` measures.
        return to_uint8(gan.generator(pack_inputs(latents, labels), training=True))

    batch_shape = [settings.batch_size * settings.n_critic, *run.image_spec]
    latent_shape = [SAMPLE_BATCH_SIZE, settings.latent_size]
    program = archive.Program(
        train_step=lower_function(run_step, variables, create_inputs(batch_shape, "uint8")),
        generate_images=lower_function(
            generate_images, variables, create_inputs(latent_shape, "float32")
        ),
        state_shapes=[list(variable.shape) for variable in variables],
        batch_shape=batch_shape,
        latent_shape=latent_shape,
        num_classes=num_classes,
        mirror=bool(settings.mirror),
        statistics=STATISTICS,
        settings=settings.model_dump(),
    )
    random_ids = set() if is_exact else set(map(id, [*gan.trainable_weights, *gan.ema_weights]))
    state = []
    for variable in variables:
        value = variable.numpy()
        is_summarized = id(variable) in random_ids or not value.any()
        state.append(archive.summarize_distribution(value) if is_summarized else value)
    archive.save_program(path, program, state)


def export_scorer(path: Path) -> None:
    """Write ResNet-18's convolutions with their batch norms folded in, as float16 (H, W, I, O)."""
    arrays, folded = weights.load_weights(weights.RESNET18)[0], {}
    for name in (key.removesuffix(".weight") for key, x in arrays.items() if x.ndim == 4):
        norm_name = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        kernel, bias = fold_batch_norm(arrays, name, norm_name, 1e-5)
        folded[f"{name}.kernel"] = kernel.transpose(2, 3, 1, 0).astype(np.float16)
        folded[f"{name}.bias"] = bias
    np.savez_compressed(path, **folded)


def export_images(path: Path, plan: Plan, quality: int) -> None:
    dataset = plan.images.sample()
    labels = np.zeros(len(dataset)) if dataset.labels is None else dataset.labels
    archive.save_images(path, dataset[:], labels, quality)


def parse_program(text: str) -> tuple[str, Values]:
    """Parse NAME:KEY=VALUE,... Separate the entries of a list with +."""
    name, _, assignments = text.partition(":")
    pairs = (pair.split("=", 1) for pair in assignments.split(",") if pair)
    return name, {k: v.split("+") if k == "schedule" else parse_yaml(v.encode()) for k, v in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "programs",
        nargs="+",
        type=parse_program,
        metavar="NAME:KEY=VALUE,...",
        help="Settings of `train`, and augment_probability, which does not adapt in a replay.",
    )
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--resolution")
    parser.add_argument("--quality", type=int, default=85, help="Of JPEG; 100 is lossless.")
    arguments = parser.parse_args()
    directory = arguments.directory
    (directory / archive.PROGRAMS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    shared = REPLAY_SETTINGS | {"dataset": arguments.dataset}
    if arguments.resolution:
        shared["resolution"] = arguments.resolution

    for name, overrides in arguments.programs:
        augment_probability = overrides.pop("augment_probability", None)
        with TemporaryDirectory() as unused, emulate_gpu():
            plan = plan_run(validate_overrides(shared | overrides | {"out": unused}))
            gan = create_initial_gan(plan.run, plan.images, plan.run.settings.precision)
            if augment_probability is not None:
                gan.augment_probability.assign(augment_probability)
            export_program(directory / archive.PROGRAMS_DIRECTORY / f"{name}.npz", plan.run, gan)
    if not (directory / archive.IMAGES_FILE).exists():
        export_images(directory / archive.IMAGES_FILE, plan, arguments.quality)
    if not (directory / archive.SCORER_FILE).exists():
        export_scorer(directory / archive.SCORER_FILE)
    sizes = {path: path.stat().st_size / 2**20 for path in sorted(directory.rglob("*.*"))}
    for path, size in (sizes | {"Total": sum(sizes.values())}).items():
        print(f"{size:6.1f} MiB  {path}")


if __name__ == "__main__":
    main()

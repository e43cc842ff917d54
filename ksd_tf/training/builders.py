"""From a run's settings to its networks, loss, regularizers and optimizers."""

import keras
import tensorflow as tf

from ksd_tf import losses, networks
from ksd_tf.config.defaults import Values
from ksd_tf.config.extensions import ARCHITECTURES, KERNEL_SETTINGS, LOSSES, MIXTURE_ARCHITECTURES
from ksd_tf.config.names import Precision
from ksd_tf.config.optimization import LEARNING_RATES, REGULARIZER_WEIGHTS
from ksd_tf.config.settings import Settings
from ksd_tf.config.training import TrainingConfig
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.inference.networks import get_network_config
from ksd_tf.losses.regularizers import JacobianPenalty
from ksd_tf.runs.run import Run
from ksd_tf.runtime.private_api import flatten_layers
from ksd_tf.training.adam import FusedAdam
from ksd_tf.training.augment import MAX_AUGMENT_PROBABILITY
from ksd_tf.training.gan import GAN
from ksd_tf.training.initialization import adapt_to_data
from ksd_tf.training.mixture_reconstruction import MixtureReconstruction
from ksd_tf.training.reconstruction import Reconstruction
from ksd_tf.training.schedules import Hyperparameters

GAN_SETTINGS = {
    "n_critic",
    "regularizer_interval",
    "augment_policy",
    "simultaneous",
    "average_half_life",
    "seed",
}


def build_gan(run: Run, precision: Precision) -> GAN:
    """Build and compile the model of `run`, in its initial state. Call it in the strategy's scope.

    Args:
        run: The source of the settings.
        precision: The networks' precision, other than "auto".
    """
    settings, network_config = run.settings, get_network_config(run, precision)
    keras.utils.set_random_seed(settings.seed)
    variables = {
        name: tf.Variable(getattr(settings, name), trainable=False, dtype="float32", name=name)
        for name in _get_variable_weights(settings)
    }
    r1, r2 = variables.get("r1", 0.0), variables.get("r2", 0.0)
    has_jacobian_penalty = variables.keys() & {"r1", "r2"}
    # Adapting the probability needs a validation split.
    is_adaptive = run.data.held_out and settings.has_adaptive_augmentation
    augment_probability = 0.0 if is_adaptive else MAX_AUGMENT_PROBABILITY
    gan = GAN(
        networks.generator(network_config),
        networks.discriminator(network_config),
        penalty=variables.get("penalty", 0.0),
        regularizers=(
            [JacobianPenalty(r1, r2, settings.regularizer_stride)] if has_jacobian_penalty else []
        ),
        augment=augment_probability if settings.augment else None,
        accumulation_steps=settings.accumulation_steps or 1,
        **settings.model_dump(include=GAN_SETTINGS),
    )
    if settings.reconstruction:
        assert settings.reconstruction_images  # a run stores its resolved settings
        is_mixture = settings.architecture in MIXTURE_ARCHITECTURES
        gan.reconstruction = (MixtureReconstruction if is_mixture else Reconstruction)(
            network_config, settings.reconstruction, settings.reconstruction_images
        )
    if gan.accumulation_steps > 1:  # a replica cannot run a collective inside a loop of its own
        for layer in flatten_layers(gan):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.synchronized = False

    loss_overrides = {k: v for k, v in variables.items() if k not in REGULARIZER_WEIGHTS}
    optimizers = []
    for name in LEARNING_RATES:
        adam = FusedAdam(getattr(settings, name), settings.beta_1, settings.beta_2)
        variables[name] = adam.learning_rate
        is_scaled = precision == "float16"
        optimizers.append(keras.optimizers.LossScaleOptimizer(adam) if is_scaled else adam)
    gan.compile(losses.create_loss(settings, **loss_overrides), *optimizers, jit_compile=False)
    gan.hyperparameters = Hyperparameters(variables, settings)
    return gan


def create_initial_gan(run: Run, train: ImageDataset | None, precision: Precision) -> GAN:
    """Return the model of `build_gan`, adapted to the training images `train` if given."""
    gan = build_gan(run, precision)
    if train is not None:
        adapt_to_data(gan, train, run.settings)
    return gan


def get_state_variables(gan: GAN) -> list[keras.Variable]:
    """Return the variables of `gan` and of its optimizers."""
    optimizers = (gan.generator_optimizer, gan.discriminator_optimizer)
    return [*gan.variables, *(v for optimizer in optimizers for v in optimizer.variables)]


def get_static_config(run: Run) -> Values:
    """Return all that the traced step of `run` depends on: two equal runs can share that step."""
    settings = run.settings
    weights = _get_variable_weights(settings)
    free = {"seed", *weights, *LEARNING_RATES} - settings.get_final_values().keys()
    static = {*TrainingConfig.model_fields, "accumulation_steps", "deterministic"} - free
    return settings.model_dump(include=static) | {
        "data": run.data,
        "variable_weights": weights,
        "specs": (LOSSES[settings.loss], ARCHITECTURES[settings.architecture]),
    }


def _get_variable_weights(settings: Settings) -> list[str]:
    """Return the settings of the loss and of the regularizers that are read from variables."""
    names = {name for name in REGULARIZER_WEIGHTS if getattr(settings, name)}
    if settings.loss in LOSSES.builtin_names:  # a user's factory may expect numbers
        names |= set(KERNEL_SETTINGS)
    return sorted(names | settings.get_final_values().keys() - set(LEARNING_RATES))

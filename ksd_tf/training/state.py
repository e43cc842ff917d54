"""Copy a GAN's variables to and from a checkpoint's arrays."""

import keras

from ksd_tf.inference.variables import (
    NamedVariables,
    assign_variables,
    get_named_variables,
    read_variables,
)
from ksd_tf.runs.checkpoints import Arrays
from ksd_tf.runtime.private_api import get_adam_moments
from ksd_tf.training.gan import GAN


def get_state_variables(gan: GAN) -> dict[str, NamedVariables]:
    """Return all that the next step depends on. The names are part of the checkpoint format."""
    groups = {"counters": {"step": gan.step, "augment_probability": gan.augment_probability}}
    if gan.reconstruction is not None:
        groups["reconstruction"] = get_named_variables(gan.reconstruction)
    for role, network, optimizer in (
        ("generator", gan.generator, gan.generator_optimizer),
        ("discriminator", gan.discriminator, gan.discriminator_optimizer),
    ):
        groups[role] = get_named_variables(network)
        names = {id(variable): name for name, variable in groups[role].items()}
        trainable = {names[id(weight)]: weight for weight in network.trainable_weights}
        if network is gan.generator:
            groups["average"] = dict(zip(trainable, gan.ema_weights, strict=True))
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            groups[f"{role}_loss_scale"] = {
                "dynamic_scale": optimizer.dynamic_scale,
                "step_counter": optimizer.step_counter,
            }
            optimizer = optimizer.inner_optimizer
        groups[f"{role}_adam"] = adam = {"iterations": optimizer.iterations}
        for name, weight in trainable.items():
            adam[f"momentum/{name}"], adam[f"velocity/{name}"] = get_adam_moments(optimizer, weight)
    return groups


def read_state(gan: GAN) -> Arrays:
    """Return a copy of the state of `gan`."""
    return {group: read_variables(named) for group, named in get_state_variables(gan).items()}


def restore_state(gan: GAN, arrays: Arrays) -> None:
    """Assign the state of `gan` from a checkpoint's `arrays`."""
    for group, variables in get_state_variables(gan).items():
        # A run that changes to float16 has no loss scale yet.
        if group in arrays or not group.endswith("_loss_scale"):
            assign_variables(variables, arrays.get(group, {}), group)

"""Create a loss from its registered name, or from a run's settings."""

from dataclasses import replace

from ksd_tf.config.extensions import KERNEL_SETTINGS, LOSSES
from ksd_tf.config.registry import resolve_callable
from ksd_tf.config.training import KernelLossConfig, TrainingConfig
from ksd_tf.errors import SettingsError
from ksd_tf.losses.heads import average_over_heads
from ksd_tf.losses.loss import Loss, Scalar
from ksd_tf.losses.stabilizers import add_barrier, add_logit


def get(
    name: str,
    sigma: float | None = None,
    b_l: float | None = None,
    b_u: float | None = None,
    anchor: float | None = None,
) -> Loss:
    """Create a registered loss.

    Args:
        name: A built-in loss, or one added with `register_loss`.
        sigma: Bandwidth of the Gaussian kernel. Default: 1.
        b_l: Lower bound on squared distances between fake outputs. Default: the loss's own.
        b_u: Upper bound on squared distances between real outputs. Default: the loss's own.
        anchor: Weight of |mean real output|² in `ksd_normal`. Default: 1.

    Returns:
        The `Loss`.
    """
    spec = LOSSES[name]
    arguments = {"sigma": sigma, "b_l": b_l, "b_u": b_u, "anchor": anchor}
    overrides = {key: value for key, value in arguments.items() if value is not None}
    defaults = {key: spec.defaults[key] for key in KERNEL_SETTINGS if key in spec.defaults}
    config = KernelLossConfig.from_dict(defaults | overrides)
    config.check_bounds()
    loss = replace(_call_factory(name, config.model_dump()))
    object.__setattr__(loss, "config", {"name": name, **config.model_dump()})
    return loss


def create_loss(settings: TrainingConfig, **overrides: Scalar) -> Loss:
    """Create the loss that a run trains with: the registered one, stabilized, for each head.

    Args:
        settings: The run's settings.
        **overrides: Values, or variables, that replace kernel settings or stabilizer weights.

    Returns:
        A `Loss` for outputs (B, heads · `settings.outputs`).
    """
    values = settings.model_dump() | overrides
    kernel = {name: values[name] for name in KERNEL_SETTINGS}
    loss = _call_factory(settings.loss, kernel)
    if loss.is_pairwise and settings.outputs > 1:
        if settings.barrier or "barrier" in overrides:
            loss = add_barrier(loss, values["barrier"], kernel["b_u"])
        if settings.logit or "logit" in overrides:
            loss = add_logit(loss, values["logit"])
    return average_over_heads(loss, settings.outputs)


def _call_factory(name: str, kernel: dict[str, Scalar]) -> Loss:
    loss = resolve_callable(LOSSES[name].factory)(**kernel)
    if not isinstance(loss, Loss):
        raise SettingsError(
            f"The factory of the loss {name!r} must return a ksd_tf.losses.Loss; "
            f"got {type(loss).__name__}."
        )
    return loss

"""The registries of losses and architectures, and their built-in entries."""

from collections.abc import Iterable
from dataclasses import dataclass

from ksd_tf.config.defaults import Values
from ksd_tf.config.registry import LazyCallable, Registry

KERNEL_SETTINGS = ("sigma", "b_l", "b_u", "anchor")
MIXTURE_ARCHITECTURES = ("mixture", "palette")  # their generators have a mixture prior
BOUNDED_SEARCH_SPACE: Values = {
    "sigma": {"min": 0.5, "max": 4.0},
    "b_l": {"min": 0.05, "max": 1.5},
    "b_u": {"min": 1.0, "max": 8.0},
}


@dataclass(frozen=True)
class LossSpec:
    """A registered loss. See `register_loss`."""

    factory: LazyCallable
    defaults: Values
    search_space: Values
    ignored_settings: frozenset[str]


@dataclass(frozen=True)
class ArchitectureSpec:
    """A registered architecture. See `register_architecture`."""

    build_generator: LazyCallable
    build_discriminator: LazyCallable
    defaults: Values
    search_space: Values


LOSSES = Registry[LossSpec]("loss")
ARCHITECTURES = Registry[ArchitectureSpec]("architecture")


def register_loss(
    name: str,
    factory: LazyCallable,
    *,
    defaults: Values | None = None,
    search_space: Values | None = None,
    ignored_settings: Iterable[str] = (),
) -> None:
    """Make a loss available to every command as `loss=name`.

    Args:
        name: The name that settings and runs store.
        factory: Returns a `ksd_tf.losses.Loss`, given the keywords `sigma`, `b_l`, `b_u` and
            `anchor`. It may be a "module:attribute" name, which is imported on first use.
        defaults: Settings that override the preset when this loss is selected.
        search_space: Ranges that `tune` searches, in the format of a config file's `space`.
            Default: `sigma`, `b_l` and `b_u`.
        ignored_settings: Kernel settings that have no effect on this loss, and are never searched.
    """
    ignored = frozenset(ignored_settings)
    space = BOUNDED_SEARCH_SPACE if search_space is None else search_space
    space = {setting: values for setting, values in space.items() if setting not in ignored}
    LOSSES.register(name, LossSpec(factory, defaults or {}, space, ignored))


def register_architecture(
    name: str,
    build_generator: LazyCallable,
    build_discriminator: LazyCallable,
    *,
    defaults: Values | None = None,
    search_space: Values | None = None,
) -> None:
    """Make a pair of networks available to every command as `architecture=name`.

    If `blueprint.classes` is not 0, both networks take `[input, label]`, with int32 labels (B,).

    Args:
        name: The name that settings and runs store.
        build_generator: Maps a `Blueprint` to a `keras.Model` from latents (B, latent_size) to
            images (B, H, W, C) in [-1, 1].
        build_discriminator: Maps a `Blueprint` to a `keras.Model` from images to (B, outputs),
            or to a multiple of that for several heads.
        defaults: Settings that override the preset and the loss's defaults.
        search_space: Ranges that `tune` searches in addition to the loss's.
    """
    spec = ArchitectureSpec(
        build_generator, build_discriminator, defaults or {}, search_space or {}
    )
    ARCHITECTURES.register(name, spec)


def _register_builtins() -> None:
    ksd, mmd = {"b_l": 0.5, "b_u": 2.0}, {"b_l": 0.25, "b_u": 4.0}
    classifier = {"outputs": 1, "gain": 16.0}
    critic = {"outputs": 1, "n_critic": 5, "penalty": 10.0, "spectral_norm": "none", "gain": 1.0}
    losses: dict[str, tuple[Values, Iterable[str]]] = {
        "ksd_uniform": (ksd, ["anchor"]),
        "ksd_normal": (ksd, []),
        "mmd_delta": (mmd, ["anchor"]),
        "mmd_normal": (mmd, ["anchor"]),
        "mmd_repulsive": (mmd, ["anchor"]),
        "mmd": ({}, ["b_l", "b_u", "anchor"]),
        "wasserstein": (critic, KERNEL_SETTINGS),
        "vanilla": (classifier, KERNEL_SETTINGS),
        "hinge": (classifier, KERNEL_SETTINGS),
    }
    for name, (defaults, ignored) in losses.items():
        factory = f"ksd_tf.losses.adversarial:{name}"
        register_loss(name, factory, defaults=defaults, ignored_settings=ignored)
    style = {
        "spectral_norm": "none",
        "gain": 0.5,
        "generator_rate": 2.5e-3,
        "discriminator_rate": 2.5e-3,
        "beta_1": 0.0,
        "beta_2": 0.99,
        "barrier": 0.25,
        "logit": 0.5,
        "regularizer_interval": 4,
    }
    architectures: dict[str, Values] = {
        name: {} for name in ("dcgan", "compact", "patch", *MIXTURE_ARCHITECTURES, "resnet")
    }
    architectures["style"] = style
    for name, defaults in architectures.items():
        module = f"ksd_tf.networks.architectures.{name}"
        builders = (f"{module}:build_generator", f"{module}:build_discriminator")
        register_architecture(name, *builders, defaults=defaults)
    LOSSES.mark_builtin()
    ARCHITECTURES.mark_builtin()


_register_builtins()

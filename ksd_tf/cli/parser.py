"""The commands and their flags, generated from the config classes."""

import argparse
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ksd_tf import __version__
from ksd_tf.config.base import BaseConfig
from ksd_tf.config.defaults import PRESETS, Values
from ksd_tf.config.extensions import ARCHITECTURES, LOSSES
from ksd_tf.config.features import FEATURE_EXTRACTORS
from ksd_tf.config.names import format_suggestion
from ksd_tf.config.options.audit import AuditOptions
from ksd_tf.config.options.data import DataOptions
from ksd_tf.config.options.evaluate import EvaluateOptions
from ksd_tf.config.options.explore import ExploreOptions
from ksd_tf.config.options.export import ExportOptions
from ksd_tf.config.options.project import ProjectOptions
from ksd_tf.config.options.sample import SampleOptions
from ksd_tf.config.options.studies import CompareOptions, TuneOptions
from ksd_tf.config.settings import Settings


class Positional(NamedTuple):
    """A positional argument. `name` is the parameter of the command's function."""

    name: str
    metavar: str
    help: str
    nargs: Literal["?", "+"] | None = None

    @property
    def usage(self) -> str:
        return {None: "{}", "?": "[{}]", "+": "{}..."}[self.nargs].format(self.metavar)


class Command(NamedTuple):
    """A subcommand. The fields of its `configs` are its flags."""

    function: str  # its name in the Python API
    summary: str
    configs: tuple[type[BaseConfig], ...]
    positionals: tuple[Positional, ...] = ()


RUN = Positional("run", "RUN", "A run directory.")
OPTIONAL_RUN = RUN._replace(nargs="?")
SOURCE = Positional("source", "SOURCE", "A dataset, as for train's --dataset.")
IMAGES = Positional("images", "IMAGE", "Image files, or directories of them.", "+")
COMMANDS = {
    "train": Command("train", "Train a GAN, or resume its run, and export it.", (Settings,)),
    "sample": Command("sample", "Generate images from a run.", (SampleOptions,), (RUN,)),
    "project": Command(
        "project", "Find the latents that reproduce images.", (ProjectOptions,), (RUN, IMAGES)
    ),
    "explore": Command(
        "explore_run", "Browse and edit a run's samples on a local page.", (ExploreOptions,), (RUN,)
    ),
    "data": Command(
        "inspect_data", "Show what training will read from a dataset.", (DataOptions,), (SOURCE,)
    ),
    "evaluate": Command(
        "evaluate",
        "Compute metrics for a run, or for one dataset against another.",
        (EvaluateOptions,),
        (OPTIONAL_RUN,),
    ),
    "audit": Command(
        "audit", "Find samples that copy a training image.", (AuditOptions,), (OPTIONAL_RUN,)
    ),
    "export": Command(
        "export_run", "Write a run's generator for serving.", (ExportOptions,), (RUN,)
    ),
    "tune": Command(
        "tune", "Search sigma, the bounds and other settings.", (TuneOptions, Settings)
    ),
    "compare": Command("compare", "Compare losses over several seeds.", (CompareOptions, Settings)),
    "devices": Command(
        "check_devices", "Check and time the training step on this machine.", (Settings,)
    ),
}
NAMED_CHOICES: dict[str, Any] = {
    "loss": LOSSES,
    "losses": LOSSES,
    "features": FEATURE_EXTRACTORS,
    "preset": PRESETS,
    "architecture": ARCHITECTURES,
}
EXTRA_FLAGS = {"label": ["--class"]}


class Parser(argparse.ArgumentParser):
    """Reports an error in one line, without the usage."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, suggest_on_error=True, **kwargs)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}\n")


def parse_plugins(arguments: list[str] | None) -> tuple[list[str], list[str]]:
    """Return the values of `--plugin`, and the other arguments, which may need those plugins."""
    parser = Parser(add_help=False)
    _add_plugin_flag(parser)
    parsed, remaining = parser.parse_known_args(arguments)
    return parsed.plugin or [], remaining


def parse_arguments(arguments: list[str]) -> tuple[str, Values]:
    """Return the command's name, and only the values that `arguments` set."""
    parser = Parser(prog="ksd-tf", description="Image GANs with indirect adversarial losses.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=format_usage(name),
            argument_default=argparse.SUPPRESS,
        )
        if name in arguments:  # the others' flags would only slow the start
            _add_arguments(subparser, command)
    parsed, unknown = parser.parse_known_args(arguments)
    values = vars(parsed)
    name = values.pop("command")
    if unknown:
        fields = [field for config in COMMANDS[name].configs for field in config.model_fields]
        flags = [*map(format_flag, fields), "--json", "--plugin"]
        parser.error(f"Unknown argument {unknown[0]}.{format_suggestion(unknown[0], flags)}")
    return name, values


def format_usage(command_name: str) -> str:
    """Return a usage line, such as "ksd-tf sample RUN [options]"."""
    positionals = [positional.usage for positional in COMMANDS[command_name].positionals]
    return " ".join(["ksd-tf", command_name, *positionals, "[options]"])


def format_flag(field_name: str) -> str:
    """Return the flag of a config field."""
    return "--" + field_name.replace("_", "-")


def format_help(config: type[BaseConfig], field_name: str) -> str:
    """Return a field's description, with its choices and its default."""
    field = config.model_fields[field_name]
    text = " ".join((field.description or "").split())
    if choices := NAMED_CHOICES.get(field_name) or _get_literal_choices(field.annotation):
        text += f" One of {', '.join(map(str, choices))}."
    if config is Settings and _has_layered_default(field_name):
        if "Default:" not in text:
            text += " Default: from the preset, the loss or the architecture."
    elif field.default is not None and field.default is not False and "Default:" not in text:
        items = field.default if isinstance(field.default, list) else [field.default]
        text += f" Default: {' '.join(map(str, items))}."
    return text


def _add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        metavar="FILE_OR_MODULE",
        help="Import Python code that registers a loss, an architecture, a dataset reader or "
        "features. It may be repeated.",
    )


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    for name, metavar, text, nargs in command.positionals:
        parser.add_argument(name, nargs=nargs, metavar=metavar, help=text)
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    _add_plugin_flag(parser)
    if Settings in command.configs:
        parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings.")
    for config in command.configs:
        for name, field in config.model_fields.items():
            parser.add_argument(
                format_flag(name),
                *EXTRA_FLAGS.get(name, []),
                help=format_help(config, name).replace("%", "%%"),
                **_get_parsing_options(field),
            )


def _get_parsing_options(field: FieldInfo) -> Values:
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    types = _flatten_union(field.annotation)
    return {"nargs": "+"} if any(get_origin(member) is list for member in types) else {}


def _has_layered_default(field_name: str) -> bool:
    """Return whether a preset, a loss or an architecture usually replaces the field's default."""
    layers = [*PRESETS.values(), *(loss.defaults for loss in LOSSES.values())]
    layers += [architecture.defaults for architecture in ARCHITECTURES.values()]
    return field_name not in ("dataset", "crop") and any(field_name in layer for layer in layers)


def _get_literal_choices(annotation: Any) -> list[Any]:
    """Return the allowed values, or nothing if `annotation` allows more than literals."""
    types = _flatten_union(annotation)
    if any(get_origin(member) is not Literal for member in types):
        return []
    return [value for member in types for value in get_args(member)]


def _flatten_union(annotation: Any) -> list[Any]:
    """Return the members of a union other than None, without their `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        return _flatten_union(get_args(annotation)[0])
    if get_origin(annotation) is UnionType:
        return [member for inner in get_args(annotation) for member in _flatten_union(inner)]
    return [] if annotation is type(None) else [annotation]

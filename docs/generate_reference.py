"""Write docs/reference.md from the code: `python docs/generate_reference.py`."""

import ast
import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_type_hints, is_typeddict

import ksd_tf
from ksd_tf.cli.parser import COMMANDS, EXTRA_FLAGS, format_flag, format_help, format_usage
from ksd_tf.config.base import BaseConfig
from ksd_tf.config.settings import Settings
from ksd_tf.config.training import TrainingConfig
from ksd_tf.runtime.process import load_tensorflow

PATH = Path(__file__).with_name("reference.md")
BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
INTRODUCTION = """# Reference

`python docs/generate_reference.py` writes this page from the code.

Every command takes `--json`, which prints its result as one JSON object, and
`--plugin FILE_OR_MODULE`. Each other flag is also a keyword of the command's Python function and,
where there is a `--config FILE`, a key of that file: `--batch-size` is `batch_size`. A boolean flag
`--x` has the opposite `--no-x`. The exit status is 0 on success, 2 for invalid settings, 1 for any
other error, and 128 plus the signal's number after an interruption.
"""


def generate_reference() -> str:
    """Return the page's Markdown."""
    load_tensorflow()
    blocks = [INTRODUCTION, *format_settings(), *format_commands(), *format_python_api()]
    return "\n\n".join(block.strip() for block in blocks) + "\n"


def format_settings() -> Iterator[str]:
    fixed = list(TrainingConfig.model_fields)
    yield "## Settings"
    yield "### Fixed for a run"
    yield format_fields(Settings, fixed)
    yield "### Free to change on resuming"
    yield format_fields(Settings, [name for name in Settings.model_fields if name not in fixed])


def format_commands() -> Iterator[str]:
    yield "## Commands"
    documented: dict[type, str] = {}
    for name, command in COMMANDS.items():
        yield f"### `{name}`"
        yield f"`{format_usage(name)}`, or `ksd_tf.{command.function}`. {command.summary}"
        if Settings in command.configs:
            yield "It takes `--config FILE` and all [settings](#settings)."
        for config in command.configs:
            if config is not Settings:
                yield format_fields(config, list(config.model_fields))
        function = inspect.unwrap(getattr(ksd_tf, command.function))
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        rows = [
            row
            for result_type in find_typed_dicts(signature.return_annotation)
            for row in describe_keys(result_type, "", name, documented)
        ]
        assert rows, f"{command.function} must return a TypedDict"
        yield format_table(["JSON key", "Type", "Meaning"], rows)


def format_fields(config: type[BaseConfig], names: list[str]) -> str:
    rows = []
    for name in names:
        flags = ", ".join(f"`{flag}`" for flag in (format_flag(name), *EXTRA_FLAGS.get(name, [])))
        bounds = [
            f"{symbol} {getattr(constraint, bound):,}"
            for constraint in config.model_fields[name].metadata
            for bound, symbol in BOUND_SYMBOLS.items()
            if hasattr(constraint, bound)
        ]
        rows.append([flags, format_help(config, name), ", ".join(bounds)])
    return format_table(["Flag", "Meaning", "Range"], rows)


def describe_keys(
    typed_dict: Any, prefix: str, command_name: str, documented: dict[type, str]
) -> Iterator[list[str]]:
    """Yield a row for each key. A nested type that is in `documented` is only referred to."""
    docstrings = read_key_docstrings(typed_dict)
    for key, annotation in get_type_hints(typed_dict).items():
        assert key in docstrings, f"{typed_dict.__name__}.{key} has no docstring"
        nested_types = list(find_typed_dicts(annotation))
        type_name = re.sub(r"\b\w+\.", "", inspect.formatannotation(annotation))
        for nested in nested_types:
            type_name = re.sub(rf"\b{nested.__name__}\b", "object", type_name)
        text = docstrings[key] + " Optional." * (key in typed_dict.__optional_keys__)
        text += "".join(f" Keys: as {documented[t]}." for t in nested_types if t in documented)
        yield [f"`{prefix}{key}`", f"`{type_name.replace('Values', 'object')}`", text]
        separator = "[]." if "list[" in type_name else ".*." if "dict[" in type_name else "."
        for nested in nested_types:
            if nested not in documented:
                documented[nested] = f"in `{prefix}{key}` of [`{command_name}`](#{command_name})"
                yield from describe_keys(nested, prefix + key + separator, command_name, documented)


def find_typed_dicts(annotation: Any) -> Iterator[Any]:
    if is_typeddict(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from find_typed_dicts(argument)


def read_key_docstrings(typed_dict: Any) -> dict[str, str]:
    """Return the string literal under each key, inherited keys included."""
    docstrings = {}
    for base in filter(is_typeddict, typed_dict.__orig_bases__):
        docstrings |= read_key_docstrings(base)
    (definition,) = ast.parse(inspect.getsource(typed_dict)).body
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                docstrings[key] = " ".join(text.split())
    return docstrings


def format_python_api() -> Iterator[str]:
    from ksd_tf.inference.trained_model import TrainedModel

    yield "## Python"
    for module in (ksd_tf, ksd_tf.losses, ksd_tf.networks):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield from format_object(f"{module.__name__}.{name}", value)
    yield from format_object("TrainedModel", TrainedModel)
    yield "### `ksd_tf.errors`"
    rows = [
        [f"`{name}`", ", ".join(base.__name__ for base in error.__bases__), error.__doc__]
        for name, error in vars(ksd_tf.errors).items()
        if inspect.isclass(error)
    ]
    yield format_table(["Exception", "Base", "Meaning"], rows)


def format_object(name: str, value: Any) -> Iterator[str]:
    assert value.__doc__, f"{name} has no docstring"
    yield f"### `{name}`"
    parts = [format_definition(name.rpartition(".")[2], value)]
    for member_name, member in vars(value).items() if inspect.isclass(value) else ():
        is_member = inspect.isfunction(member) or isinstance(member, property | cached_property)
        if is_member and member.__doc__ and not member_name.startswith("_"):
            parts.append(format_definition(f".{member_name}", member))
    yield "```text\n" + "\n\n".join(parts) + "\n```"


def format_definition(name: str, value: Any) -> str:
    """Return the signature, without annotations, above the indented docstring."""
    if callable(value):
        function = value.__init__ if inspect.isclass(value) else value
        signature = inspect.signature(function, annotation_format=Format.STRING)
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in signature.parameters.values()
            if parameter.name != "self"
        ]
        text = inspect.Signature(parameters).format(max_width=100 - len(name))
        name += re.sub(r"<.*? at 0x\w+>", "...", text)  # a default's address changes every run
    lines = inspect.cleandoc(value.__doc__).splitlines()
    return "\n".join([name, *(line and f"    {line}" for line in lines)])


def format_table(header: list[str], rows: list[list[str]]) -> str:
    def format_row(cells: list[str]) -> str:
        # Outside code spans, Markdown would read <name> as an HTML tag.
        escaped = (re.sub(r"(`.*?`)|<(?=\w)", lambda m: m[1] or "&lt;", cell) for cell in cells)
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in escaped) + " |"

    return "\n".join([format_row(header), "|---" * len(header) + "|", *map(format_row, rows)])


if __name__ == "__main__":
    PATH.write_text(generate_reference(), encoding="utf-8", newline="\n")

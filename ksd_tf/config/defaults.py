"""The presets, read from `presets.yaml`."""

from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

type Values = dict[str, Any]


def parse_yaml(content: bytes) -> Any:
    # YAML 1.2, in which 5e-4 is a number and a repeated key is an error.
    return YAML(typ="safe", pure=True).load(content)


PRESETS: dict[str, Values] = parse_yaml(files().joinpath("presets.yaml").read_bytes())

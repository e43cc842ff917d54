"""Name a network's variables, and copy them to and from a checkpoint's arrays."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import keras

from ksd_tf.errors import RunError
from ksd_tf.runs.checkpoints import NamedArrays
from ksd_tf.runtime.private_api import flatten_layers

type NamedVariables = dict[str, keras.Variable]


def get_named_variables(network: keras.Model) -> NamedVariables:
    """Return `network.variables` by path, with the same keys in every process.

    Keras names an unnamed layer or variable with a process-wide counter ("dense_7"). Such names
    are renumbered from 0 in order of creation, among their siblings.
    """
    class_names = {type(layer).__name__ for layer in flatten_layers(network)}
    automatic = {_normalize_name(name) for name in (*class_names, "Variable", "SeedGenerator")}
    paths = [tuple(variable.path.split("/")) for variable in network.variables]
    counters: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
    for path in paths:
        for depth, name in enumerate(path):
            prefix, counter = _split_counter(name)
            counters[*path[:depth], prefix].add(counter)

    def renumber(parents: tuple[str, ...], name: str) -> str:
        prefix, counter = _split_counter(name)
        if _normalize_name(prefix) not in automatic:
            return name
        rank = sorted(counters[*parents, prefix]).index(counter)
        return f"{prefix}_{rank}" if rank else prefix

    named, occurrences = {}, Counter[str]()
    for path, variable in zip(paths, network.variables, strict=True):
        key = "/".join(renumber(path[:depth], name) for depth, name in enumerate(path))
        occurrences[key] += 1  # the layers of two nested models can have the same path
        named[key if occurrences[key] == 1 else f"{key}#{occurrences[key]}"] = variable
    return named


def read_variables(variables: Mapping[str, keras.Variable]) -> NamedArrays:
    """Return a copy of each variable's value."""
    return {name: variable.numpy() for name, variable in variables.items()}


def assign_variables(
    variables: Mapping[str, keras.Variable], arrays: NamedArrays, group: str
) -> None:
    """Assign each variable the array of the same name.

    Raises:
        RunError: If the names or shapes in the checkpoint's `group` differ from the variables'.
    """
    advice = "The run's architecture or settings have changed since it was saved."
    if unmatched := sorted(variables.keys() ^ arrays.keys()):
        problem = "is missing" if unmatched[0] in variables else "is not in the network"
        raise RunError(f"Checkpoint variable '{group}/{unmatched[0]}' {problem}. {advice}")
    for name, variable in variables.items():
        if arrays[name].shape != tuple(variable.shape):
            raise RunError(
                f"Checkpoint variable '{group}/{name}' has shape {arrays[name].shape}; expected "
                f"{tuple(variable.shape)}. {advice}"
            )
        variable.assign(arrays[name])


def _split_counter(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_([1-9]\d*)", name)
    return (match[1], int(match[2])) if match else (name, 0)


def _normalize_name(name: str) -> str:
    """Map a class name and its snake case form to the same string."""
    return name.replace("_", "").lower()

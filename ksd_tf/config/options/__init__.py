"""The options of each command but `train`: the source of its flags and Python arguments."""

MAX_COUNT = 1_000_000

"""A dataset's own splits, such as train and test: their detection by name, and their selection."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ksd_tf.errors import DataError

TRAIN, VALIDATION, TEST = "train", "validation", "test"
ALL, UNASSIGNED = "all", "other"
SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
    **dict.fromkeys(("pred", "predict", "prediction"), "prediction"),
    "holdout": "holdout",
    "extra": "extra",
}
GENERIC_WORDS = {"data", "dataset", "set", "sets", "split", "image", "images", "img", "imgs"}
SHARD_SUFFIX = re.compile(r"-\d+-of-\d+.*|\.(tar(\.\w+)?|t[gbx]z2?|parquet)$", re.IGNORECASE)
JOINED_WORD = re.compile(rf"\b({'|'.join(SPLIT_BY_WORD)})({'|'.join(GENERIC_WORDS)})\b")
CELEBA_NAME = re.compile(r"(?:.*/)?(\d{6})\.(?:jpg|png)")
CELEBA_SPLIT_ENDS = {TRAIN: 162_770, VALIDATION: 182_637, TEST: 202_599}


class SplitName(NamedTuple):
    """The parts of a name such as `seg_train2017`."""

    split: str  # "train"
    qualifier: str  # "seg": what remains without the split, numbers and generic words


class SplitSelection(NamedTuple):
    selected: tuple[str, ...]
    unused: tuple[str, ...]

    @property
    def setting(self) -> str | None:
        """The value of `split` that repeats this selection."""
        return ",".join(self.selected) or None


def split_words(name: str) -> list[str]:
    """Return the lowercase words and numbers of a snake_case, camelCase or spaced name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=X)(?=train|test|val)", " ", name).lower()
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", spaced))
    return JOINED_WORD.sub(r"\1 \2", words).split()


def parse_split_name(name: str) -> SplitName | None:
    """Return the split that a directory, file or array name contains, if exactly one."""
    words = split_words(SHARD_SUFFIX.sub("", name))
    splits = {SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD}
    if len(splits) != 1:
        return None
    ignored = SPLIT_BY_WORD.keys() | GENERIC_WORDS
    qualifier = "_".join(word for word in words if word not in ignored and not word.isdecimal())
    return SplitName(splits.pop(), qualifier)


def find_split_names(siblings: Collection[str]) -> dict[str, SplitName]:
    """Return those of the sibling names that are splits.

    One name alone, such as `train` among vehicle classes or `bullet_train` beside `test_tube`, is
    a class. It takes two splits with the same qualifier, or nothing but unqualified splits.
    """
    parsed = {name: split for name in siblings if (split := parse_split_name(name))}
    splits_by_qualifier = defaultdict(set)
    for parts in parsed.values():
        splits_by_qualifier[parts.qualifier].add(parts.split)
    if len(parsed) == len(siblings) and splits_by_qualifier.keys() == {""}:
        return parsed
    paired = {qualifier for qualifier, splits in splits_by_qualifier.items() if len(splits) > 1}
    if paired and len(parsed) == len(siblings):
        return parsed
    return {name: split for name, split in parsed.items() if split.qualifier in paired}


def find_split_directories(directories: Iterable[str]) -> dict[str, SplitName]:
    """Return the paths that are splits, among relative `directories` and their ancestors."""
    children = defaultdict(set)
    for directory in set(directories):
        while directory:
            directory, _, name = directory.rpartition("/")
            children[directory].add(name)
    return {
        f"{parent}/{name}".lstrip("/"): split
        for parent, names in children.items()
        for name, split in find_split_names(names).items()
    }


def get_directory_split(directory: str, split_directories: dict[str, SplitName]) -> str:
    """Return the split of the outermost split directory that contains `directory`."""
    path = ""
    for name in directory.split("/"):
        path = f"{path}/{name}".lstrip("/")
        if path in split_directories:
            return split_directories[path].split
    return UNASSIGNED


def get_file_name_splits(names: Sequence[str]) -> list[str] | None:
    """Return each file's split if all are named like `train_1.jpg` and `test_1.jpg`."""
    file_splits = []
    for name in names:
        if not (parsed := parse_split_name(name.rpartition("/")[2])):
            return None
        file_splits.append(parsed.split)
    return file_splits if len(set(file_splits)) > 1 else None


def get_celeba_splits(names: Sequence[str]) -> list[str] | None:
    """Return the official split of each file if `names` are exactly CelebA's numbered images."""
    if len(names) != CELEBA_SPLIT_ENDS[TEST]:
        return None
    numbers = [int(match[1]) if (match := CELEBA_NAME.fullmatch(name)) else 0 for name in names]
    if sorted(numbers) != list(range(1, len(names) + 1)):
        return None
    ends = CELEBA_SPLIT_ENDS.items()
    return [next(split for split, end in ends if number <= end) for number in numbers]


def normalize_split(name: str) -> str:
    """Return the standard name of a split, such as "validation" for `val` or `valid_set`."""
    parsed = parse_split_name(name)
    return parsed.split if parsed else name.strip().lower()


def select_splits(counts: dict[str, int], requested: str | None, name: object) -> SplitSelection:
    """Choose the splits to read.

    Args:
        counts: The number of images in each split. `UNASSIGNED` counts those outside any.
        requested: The `split` setting.
        name: The dataset's name, for error messages.

    Returns:
        The selection, which is empty if the dataset has no splits.

    Raises:
        DataError: If a requested split is missing, or no split is clearly the training split.
    """
    available = sorted(counts, key=lambda split: (split != TRAIN, split))
    listing = ", ".join(f"{split} ({counts[split]:,})" for split in available)
    if available in ([], [UNASSIGNED]):
        if requested and requested.lower() != ALL:
            raise DataError(f"{name} has no splits; got --split {requested}.")
        return SplitSelection((), ())
    if requested is None:
        is_clear = counts.get(TRAIN, 0) >= counts.get(UNASSIGNED, 1)
        if not is_clear and len(available) > 1:
            raise DataError(
                f"The training split of {name} is ambiguous: it has {listing}. "
                f"Choose with --split, such as --split {available[0]} or --split {ALL}."
            )
        selected = available[:1]
    elif requested.lower() == ALL:
        selected = available
    else:
        parts = [part.strip() for part in re.split("[,+]", requested)]
        by_name = {normalize_split(split): split for split in available} | {s: s for s in available}
        selected = []
        for part in parts:
            if not (split := by_name.get(part) or by_name.get(normalize_split(part))):
                raise DataError(f"{name} has no split {part!r}. It has {listing}.")
            selected.append(split)
    return SplitSelection(
        tuple(split for split in available if split in selected),
        tuple(split for split in available if split not in selected),
    )

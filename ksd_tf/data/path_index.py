"""Matching of the paths that a table lists to a dataset's images."""

import posixpath
from collections.abc import Sequence
from functools import cached_property

from ksd_tf.data.labels import LabelError
from ksd_tf.data.tables import Table

AMBIGUOUS = -1


class PathIndex:
    """Finds images by path: relative to the table, or else by the end of the path.

    Args:
        names: The images' paths in the dataset.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_image(self, table: Table, path: str) -> int | None:
        """Return the index of the image that a row of `table` names, or None.

        Raises:
            LabelError: If `path` matches several images.
        """
        path = posixpath.normpath(path.replace("\\", "/"))
        relative = posixpath.normpath(posixpath.join(table.directory, path))
        # `train.csv` commonly lists the files of the sibling directory `train`.
        for candidate in (relative, posixpath.join(table.directory, table.stem, path)):
            if candidate in self._by_name:
                return self._by_name[candidate]
        is_local = table.stem == "metadata" and table.directory and "/" not in path
        for candidate in (relative,) if is_local else (relative, path):
            index = self._by_suffix.get(candidate.casefold())
            if index == AMBIGUOUS:
                raise LabelError(
                    f"{table.name} lists {path}, which matches several images. "
                    "Give its directory too"
                )
            if index is not None:
                return index
        # The row may start above the dataset's root, as an absolute path does.
        while "/" in path:
            path = path.partition("/")[2]
            if path in self._by_name:
                return self._by_name[path]
        return None

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._names)}

    @cached_property
    def _by_suffix(self) -> dict[str, int]:
        """Maps each case-folded path suffix, with and without its extension, to its image."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self._names):
            path = name.casefold()
            while path:
                for key in (path, posixpath.splitext(path)[0]):
                    indices[key] = index if indices.get(key, index) == index else AMBIGUOUS
                path = path.partition("/")[2]
        return indices

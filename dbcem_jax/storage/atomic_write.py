"""Replaces a file so that a reader, or a kill, finds the old content or the new."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which replaces `path` on success."""
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    partial.touch()  # So that an unwritable directory fails before the work.
    try:
        yield partial
        sync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())

"""Writes a command's `--output` completely or not at all."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dbcem_jax.errors import InputError
from dbcem_jax.storage.atomic_write import write_atomically
from dbcem_jax.types import PathLike


@contextlib.contextmanager
def open_output(output: PathLike, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yields a temporary path, which replaces `output` on success."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} has the wrong extension. Use {' or '.join(suffixes)}.")
    try:
        with write_atomically(path) as partial:
            yield partial
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from error


def save_figure(figure_fn: Callable[[], Any], output: PathLike) -> None:
    """A bad path is rejected before `figure_fn` runs."""
    with open_output(output, (".png", ".svg", ".pdf")) as path:
        figure_fn().savefig(path, dpi=120)

"""Checkpoints through Orbax: named NumPy arrays, tied to no device and to no path.

Nothing is deleted until a newer checkpoint has been read back. Orbax's `CheckpointManager` would
delete without that check.
"""

import contextlib
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import lazy_loader
import numpy as np

from dbcem_jax.errors import InputError
from dbcem_jax.storage.migrations import Arrays

# Importing Orbax takes over a second, and a run needs it only when it first saves.
ocp = lazy_loader.load("orbax.checkpoint", suppress_warning=True)

MAX_TO_KEEP = 2
# Small chunks are written and freed in sequence. Large ones would double the memory in use.
_CHUNK_BYTES = 2**22
_CORRUPT_SUFFIX = ".corrupt"
_EMPTY_MARKER = "none-yet"
"""Tells a run that was killed before its first checkpoint from one that has lost them."""


class Checkpoint(NamedTuple):
    number: int
    arrays: Arrays


def mark_as_empty(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    (directory / _EMPTY_MARKER).touch()


def is_marked_as_empty(directory: Path) -> bool:
    return (directory / _EMPTY_MARKER).exists()


def list_checkpoints(directory: Path) -> list[int]:
    """Their numbers, newest first."""
    names = os.listdir(directory) if directory.is_dir() else []
    return sorted(
        (int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name)), reverse=True
    )


def save_checkpoint(directory: Path, number: int, arrays: Arrays) -> None:
    """Writes checkpoint `number` under a temporary name, renames it, and reads it back."""
    if number in list_checkpoints(directory):
        return
    directory.mkdir(exist_ok=True)
    _delete_partial(directory)
    # Orbax checks its own index, but not the arrays' bytes.
    contents = {name: _split_into_chunks(array) for name, array in arrays.items()}
    contents["checksum"] = _compute_checksum(contents)
    try:
        with _open_checkpointer(directory) as (checkpointer, root):
            options = ocp.args.PyTreeSave(contents, ocdbt_target_data_file_size=_CHUNK_BYTES)
            checkpointer.save(root / str(number), options)
        _verify_saved(directory, number)
    except ValueError as error:  # TensorStore reports a failed write in this way.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        raise OSError(os.strerror(int(code[1])) if code else str(error)) from error
    finally:
        _delete_partial(directory)
    (directory / _EMPTY_MARKER).unlink(missing_ok=True)


def delete_replaced(directory: Path) -> None:
    """Call it after `save_checkpoint` has succeeded."""
    numbers = list_checkpoints(directory)
    paths = [directory / str(number) for number in numbers[MAX_TO_KEEP:]]
    for path in directory.glob(f"*{_CORRUPT_SUFFIX}"):
        number = path.name.partition(".")[0]
        paths += [path] * (number.isdecimal() and int(number) <= numbers[0])
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def load_newest(directory: Path) -> Checkpoint | None:
    """The newest checkpoint that is intact, or None if there is none. It changes nothing."""
    try:
        numbers = list_checkpoints(directory)
        for number in numbers:
            if (contents := _read_unless_corrupt(directory, number)) is not None:
                arrays = {name: _join_chunks(contents.pop(name)) for name in list(contents)}
                return Checkpoint(number, arrays)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or directory}: {error.strerror}.") from error
    if numbers:
        raise InputError(
            f"every checkpoint in {directory} is corrupt. Restore them from a copy, or start a "
            "new run."
        )
    return None


def set_aside_newer(directory: Path, number: int) -> None:
    """Renames the corrupt checkpoints that `load_newest` skipped, so that they are saved again."""
    for newer in (n for n in list_checkpoints(directory) if n > number):
        names = (f"{newer}.{index}{_CORRUPT_SUFFIX}" for index in range(10**6))
        (directory / str(newer)).rename(next(p for n in names if not (p := directory / n).exists()))


def _verify_saved(directory: Path, number: int) -> None:
    try:
        _read_contents(directory, number)
    except Exception as error:
        set_aside_newer(directory, number - 1)
        raise OSError(f"checkpoint {number} cannot be read back ({error})") from error


def _read_unless_corrupt(directory: Path, number: int) -> dict[str, Any] | None:
    try:
        return _read_contents(directory, number)
    except MemoryError:
        raise
    except Exception:  # Corruption raises nearly any error, and so does a failed read.
        path = directory / str(number)
        _read_every_file(path)
        logging.getLogger(__name__).warning("The checkpoint %s is corrupt; skipping it.", path)
        return None


def _read_every_file(path: Path) -> None:
    """Raises any I/O error as itself."""
    if path.is_dir():
        for child in path.iterdir():
            _read_every_file(child)
    else:
        path.read_bytes()


def _read_contents(directory: Path, number: int) -> dict[str, Any]:
    with _open_checkpointer(directory) as (checkpointer, root):
        contents = checkpointer.restore(root / str(number))
    if contents.pop("checksum") != _compute_checksum(contents):
        raise ValueError(f"checkpoint {number} has a wrong checksum")
    return contents


def _split_into_chunks(array: np.ndarray) -> Any:
    """Orbax's own chunks must divide the shape, so a prime length gives it a chunk for each row."""
    if array.size == 0:  # Orbax rejects it. An environment's state may have one.
        return {"shape": np.array(array.shape), "empty": np.zeros(1, array.dtype)}
    if array.nbytes <= _CHUNK_BYTES:
        return array
    chunks = np.array_split(array.ravel(), array.nbytes // _CHUNK_BYTES + 2)
    return {"shape": np.array(array.shape), "pieces": chunks}


def _join_chunks(stored: Any) -> np.ndarray:
    if isinstance(stored, dict) and "empty" in stored:
        return np.zeros(stored["shape"], stored["empty"].dtype)
    if isinstance(stored, dict):
        return np.concatenate(stored["pieces"]).reshape(stored["shape"])
    return stored


def _compute_checksum(contents: Mapping[str, Any]) -> np.ndarray:
    total = 0
    for _, stored in sorted(contents.items()):
        for chunk in stored.get("pieces", ()) if isinstance(stored, dict) else [stored]:
            total = zlib.crc32(chunk.ravel().view(np.uint8).data, total)
    return np.array(total, np.uint32)


def _delete_partial(directory: Path) -> None:
    for path in directory.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _open_checkpointer(directory: Path) -> Iterator[tuple[Any, Path]]:
    """Yields a checkpointer, and a path to `directory` that Orbax can use."""
    # Training waits for the save, so no copy is needed. Replay data hardly compresses.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
    )
    # Of several hosts, the first saves alone. Orbax would wait for the others.
    options = {"multiprocessing_options": ocp.options.MultiprocessingOptions(active_processes={0})}
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, type_handler_registry=registry, **options
    )
    with ocp.Checkpointer(handler, **options) as checkpointer, contextlib.ExitStack() as stack:
        root = directory.absolute()
        # Orbax reads a path as a glob pattern and as a URL, so it gets a link with a plain name.
        if not all(re.fullmatch(r"[\w -][\w .-]*", part, re.ASCII) for part in root.parts[1:]):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoints")
            link.symlink_to(root, target_is_directory=True)
            root = link
        yield checkpointer, root

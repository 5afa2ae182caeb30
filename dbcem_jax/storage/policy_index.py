"""Finds a run's policy files and reads their descriptions. It imports no JAX."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np

from dbcem_jax.config.run import Which
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.stored_config import require_known_format
from dbcem_jax.types import PathLike


def get_policy_path(policy_directory: Path, seed: int) -> Path:
    return policy_directory / f"seed_{seed}.npz"


def get_policy_directory(policy_directory: Path, which: Which) -> Path:
    return policy_directory / "last" if which == "last" else policy_directory


def find_policy_files(directory: PathLike, which: Which = "best") -> dict[int, Path]:
    """By seed, in order. `directory` is a run or its `policy/`."""
    if which not in get_args(Which):
        raise make_unknown_name_error("which", str(which), get_args(Which))
    run = RunDirectory(directory)
    run.reject_sweep()
    paths = _find_policy_directory(run, which).glob("seed_*.npz")
    names = {path.stem.removeprefix("seed_"): path for path in paths}
    if not (files := {int(name): path for name, path in names.items() if name.isdecimal()}):
        raise InputError(
            f"there is no trained policy in {run.path}. Give the directory that `dbcem train` "
            "printed; a run saves its policy with each checkpoint."
        )
    return dict(sorted(files.items()))


@contextlib.contextmanager
def open_policy_file(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the description and the archive. An error in the block means a corrupt file."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            description = json.loads(str(archive["description"]))
            require_known_format(description["format_version"], path)
            yield description, archive
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is corrupt ({error}). `dbcem resume` writes it again from the checkpoint."
        ) from error


def describe_stale_policy(run: RunDirectory, seed: int, evaluated_steps: int) -> str | None:
    """Says what is stored, if that is older than the evaluation at `evaluated_steps`."""
    path, stored = get_policy_path(_find_policy_directory(run, "last"), seed), "no policy is stored"
    if path.exists():
        with open_policy_file(path) as (description, _):
            env_steps = description.get("env_steps")
        if env_steps is None or env_steps >= evaluated_steps:
            return None
        stored = f"its stored policy is of step {env_steps:,}"
    return f"{run.path}: seed {seed} was evaluated at step {evaluated_steps:,}, but {stored}."


def _find_policy_directory(run: RunDirectory, which: Which) -> Path:
    """A run of format 1 or 2 has one policy for each seed, which is its best and its last."""
    root = run.policy if run.policy.is_dir() else run.path
    return path if (path := get_policy_directory(root, which)).is_dir() else root

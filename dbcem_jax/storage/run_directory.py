"""A run's directory: its paths, its `config.json`, and the lock on it.

A sweep's directory has `sweep.json`, and a run's directory for each point.
"""

import contextlib
import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from dbcem_jax.errors import InputError, RunError
from dbcem_jax.storage.atomic_write import PARTIAL_PREFIX, write_atomically
from dbcem_jax.storage.migrations import FORMAT_VERSION
from dbcem_jax.storage.stored_config import StoredConfig
from dbcem_jax.storage.tables import Evaluation, read_evaluations, read_table
from dbcem_jax.types import PathLike


class RunDirectory:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        # The user's code may change the working directory during a run.
        root = self.path.absolute()
        self.checkpoints, self.policy = root / "checkpoints", root / "policy"
        self.evaluations, self.iterations = root / "evaluations.csv", root / "iterations.csv"
        self.config, self._lock = root / "config.json", root / ".lock"
        self.sweep, self.failure = root / "sweep.json", root / "failure.txt"
        self._lock_status: os.stat_result | None = None

    @classmethod
    def create(cls, path: PathLike | None, env: str | None, algo: str) -> "RunDirectory":
        """`path`, which must be empty, or else `runs/ENV-ALGO-N` with the first unused number."""
        if path is not None:
            cls(path).require_empty()
            return cls(path)
        stem = re.sub(r"\W+", "-", f"{env or 'custom'}-{algo}").lower()
        for number in itertools.count(1):
            candidate = Path("runs", f"{stem}-{number}")
            with _translate_create_errors(candidate), contextlib.suppress(FileExistsError):
                candidate.mkdir(parents=True)
                break
        return cls(candidate)

    @property
    def quoted_path(self) -> str:
        return shlex.quote(f"./{self.path}" if str(self.path).startswith("-") else str(self.path))

    @property
    def is_sweep(self) -> bool:
        return os.path.exists(self.sweep)

    def list_points(self) -> list["RunDirectory"]:
        return [RunDirectory(path.parent) for path in sorted(self.path.glob("*/config.json"))]

    def write_grid_names(self, names: list[str]) -> None:
        with _translate_create_errors(self.path), write_atomically(self.sweep) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "grid": names}) + "\n")

    def read_grid_names(self) -> list[str]:
        try:
            return list(json.loads(self.sweep.read_bytes())["grid"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is not a sweep: cannot read sweep.json ({error})."
            ) from error

    def read_failure(self) -> str | None:
        """Why a sweep stopped this run, if it did."""
        return self.failure.read_text("utf-8").strip() if os.path.exists(self.failure) else None

    def reject_sweep(self) -> None:
        if self.is_sweep:
            raise InputError(
                f"{self.path} is a sweep. Give one of the directories in it, each of which is a "
                "run. To continue it from Python, call dbcem_jax.resume_sweep."
            )

    def require_empty(self) -> None:
        with _translate_create_errors(self.path):
            if self.config.exists() or self.is_sweep:
                kind = "sweep" if self.is_sweep else "run"
                raise InputError(
                    f"{self.path} already holds a {kind}. Resume it with "
                    f"`dbcem resume {self.quoted_path}`, or choose another directory."
                )
            ignored = {self._lock.name, PARTIAL_PREFIX + self.config.name}
            if self.path.exists() and {entry.name for entry in self.path.iterdir()} - ignored:
                raise InputError(f"{self.path} is not empty. Choose a new or empty directory.")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """The system releases the lock when its process exits, so it is never stale."""
        lock = filelock.FileLock(self._lock, blocking=False)
        with contextlib.ExitStack() as stack:
            with _translate_create_errors(self.path):
                try:
                    stack.enter_context(lock)
                except filelock.Timeout:
                    raise InputError(
                        f"another process is writing {self.path}. Wait for it, or stop it first."
                    ) from None
                # While the file is open, no other file can reuse its inode.
                self._lock_status = os.fstat(stack.enter_context(self._lock.open("rb")).fileno())
            yield

    def require_lock(self) -> None:
        """Raises if the path no longer leads to the directory that this process locked."""
        assert self._lock_status
        if not (self._lock.exists() and os.path.samestat(self._lock.stat(), self._lock_status)):
            raise RunError(
                f"{self.path} was moved, deleted or replaced during training, so this process "
                "stops without writing to it. A moved run resumes from its last checkpoint."
            )

    def write_config(self, config: StoredConfig) -> None:
        with _translate_create_errors(self.path):
            self.config.parent.mkdir(exist_ok=True)
            with write_atomically(self.config) as partial:
                partial.write_text(json.dumps(config.to_json(), indent=2) + "\n")

    def read_config(self) -> StoredConfig:
        self.reject_sweep()
        try:
            values = json.loads(self.config.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.path} is not a run: it has no config.json. "
                "Give the directory that `dbcem train` printed."
            ) from None
        except OSError as error:
            raise InputError(f"cannot read {self.config}: {error.strerror}.") from error
        except ValueError as error:
            raise InputError(
                f"{self.config} is corrupt ({error}). Correct it, or restore it from a copy."
            ) from error
        return StoredConfig.from_json(values, self.config)

    def read_evaluations(self) -> list[Evaluation]:
        return read_evaluations(self.evaluations)

    def read_iterations(self, seed: int) -> dict[str, list[float]]:
        """One seed's values by column, in order of steps."""
        rows = [row for row in read_table(self.iterations) if row["seed"] == seed]
        rows.sort(key=lambda row: row["env_steps"])
        return {
            name: [row[name] if isinstance(row[name], int | float) else math.nan for row in rows]
            for name in (rows[0] if rows else ())
        }


def open_runs(directories: PathLike | Iterable[PathLike]) -> list[RunDirectory]:
    """A sweep stands for its points."""
    paths = [directories] if isinstance(directories, str | os.PathLike) else directories
    runs = [r for d in map(RunDirectory, paths) for r in (d.list_points() if d.is_sweep else [d])]
    if not runs:
        raise InputError("directories is empty. Give at least one run.")
    return runs


@contextlib.contextmanager
def _translate_create_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write a run in {path}: {error.strerror}. Choose another directory."
        ) from error

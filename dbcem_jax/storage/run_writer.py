"""Writes a run's tables, checkpoints and policies, and reads back where to resume."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dbcem_jax.config.run import Which
from dbcem_jax.envs.base import Env
from dbcem_jax.errors import InputError, RunError
from dbcem_jax.jax_utils.tree import tree_index
from dbcem_jax.networks.policy import Policy
from dbcem_jax.storage import checkpoints, migrations
from dbcem_jax.storage.atomic_write import sync_file
from dbcem_jax.storage.migrations import Arrays
from dbcem_jax.storage.policy_file import write_policy
from dbcem_jax.storage.policy_index import get_policy_directory
from dbcem_jax.storage.run_directory import RunDirectory
from dbcem_jax.storage.stored_config import StoredConfig, find_differences
from dbcem_jax.storage.tables import Evaluation, Row, TableWriter, parse_table


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A checkpoint's content, in the current format."""

    number: int
    state_arrays: Arrays
    """By their dotted paths, with a row for each seed."""
    evaluations: list[Evaluation]
    seconds: float


def load_snapshot(directory: RunDirectory, config: StoredConfig) -> Snapshot | None:
    """The newest checkpoint, if it was saved with `config`. It changes nothing."""
    checkpoint = checkpoints.load_newest(directory.checkpoints)
    if checkpoint is None:
        return None
    arrays = checkpoint.arrays
    if migrations.is_current_checkpoint(arrays):
        identity = json.loads(arrays["run.identity"].tobytes())
        rows, seconds = json.loads(arrays["run.evaluations"].tobytes()), arrays["run.seconds"]
    else:
        identity = migrations.get_checkpoint_hyperparams(arrays)
        rows = parse_table(arrays["evaluations.csv"].tobytes())
        arrays, seconds = migrations.migrate_checkpoint(arrays, config.settings), arrays["seconds"]
    if differences := find_differences(identity, _get_identity(config)):
        raise InputError(
            f"{directory.config} differs from the run's checkpoint: {'; '.join(differences)}. "
            "Restore the original config.json, or start a new run."
        )
    return Snapshot(checkpoint.number, arrays, [*map(Evaluation.from_row, rows)], float(seconds))


class RunWriter:
    """The caller holds the directory's lock."""

    def __init__(self, directory: RunDirectory, config: StoredConfig) -> None:
        self._directory, self._config = directory, config
        self._tables = {
            "evaluations": TableWriter(directory.evaluations),
            "iterations": TableWriter(directory.iterations),
        }

    def start(self, snapshot: Snapshot | None) -> None:
        """Removes the rows after `snapshot`, which training will write again."""
        directory = self._directory
        if snapshot is None and not checkpoints.is_marked_as_empty(directory.checkpoints):
            tables = (directory.evaluations, directory.iterations)
            if directory.policy.exists() or any(t.exists() and t.stat().st_size for t in tables):
                raise InputError(
                    f"the checkpoints of {directory.path} are missing, so it cannot resume. "
                    "Restore them from a copy, or start a new run in another directory."
                )
        directory.write_config(self._config)
        with self._translate_write_errors():
            directory.failure.unlink(missing_ok=True)
            limits = {}
            if snapshot is None:
                checkpoints.mark_as_empty(directory.checkpoints)
            else:
                checkpoints.set_aside_newer(directory.checkpoints, snapshot.number)
                env_steps = snapshot.state_arrays["env_steps"].tolist()
                limits = dict(zip(self._config.run.seeds, env_steps, strict=True))
            self._tables["iterations"].retain(lambda r: r["env_steps"] <= limits.get(r["seed"], -1))
            self._tables["evaluations"].rewrite(
                [row.to_row() for row in snapshot.evaluations] if snapshot else []
            )

    def log(self, table: str, rows: Sequence[Row]) -> None:
        with self._translate_write_errors():
            self._tables[table].append(rows)

    def save(
        self,
        state_arrays: Mapping[str, np.ndarray],
        evaluations: Sequence[Evaluation],
        seconds: float,
        policies: Mapping[Which, tuple[Policy, np.ndarray]],
        env: Env,
    ) -> None:
        """Each value of `policies` has the seeds' stacked policies, and their steps."""
        directory, env_steps = self._directory, state_arrays["env_steps"].tolist()
        rows = [row.to_row() for row in evaluations]
        extras = {
            "run.seconds": np.array(seconds),
            "run.evaluations": _encode_json(rows),
            "run.identity": _encode_json(_get_identity(self._config)),
        }
        with self._translate_write_errors():
            # A spreadsheet that was opened earlier may have saved fewer rows since.
            self._tables["evaluations"].rewrite(rows)
            sync_file(directory.iterations)
            checkpoints.save_checkpoint(
                directory.checkpoints, sum(env_steps), {**state_arrays, **extras}
            )
        for which, (stacked, steps) in policies.items():
            output_directory = get_policy_directory(directory.policy, which)
            for row, seed in enumerate(self._config.run.seeds):
                with self._translate_write_errors():
                    policy = tree_index(stacked, row)
                    write_policy(output_directory, seed, policy, env, int(steps[row]))
        with self._translate_write_errors():
            checkpoints.delete_replaced(directory.checkpoints)

    def write_failure(self, problem: str) -> None:
        with self._translate_write_errors():
            self._directory.failure.write_text(problem + "\n", encoding="utf-8")

    def describe_stored(self) -> str:
        numbers = checkpoints.list_checkpoints(self._directory.checkpoints)
        if not numbers:
            return f"{self._directory.path} has no checkpoint and no policy."
        env_steps = numbers[0] // len(self._config.run.seeds)
        return f"The newest checkpoint in {self._directory.path} is of step {env_steps:,}."

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        self._directory.require_lock()
        try:
            yield
        except OSError as error:
            self._directory.require_lock()
            raise RunError(
                f"cannot write to {self._directory.path}: {error}. {self.describe_stored()} "
                "If the disk is full, free some space. Then resume the run."
            ) from error


def _encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _get_identity(config: StoredConfig) -> dict[str, Any]:
    """What `config.json` must still say. The user's code is checked against that file."""
    identity = config.task_identity | config.method_identity | {"seeds": list(config.run.seeds)}
    if "anneal_steps" not in config.explicit_settings:  # It follows the budget.
        identity.pop("anneal_steps", None)
    return {name: value for name, value in identity.items() if not name.endswith(" code")}

"""One run's record during training: its evaluations, and the rows that go to its loggers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dbcem_jax.config.run import RunConfig
from dbcem_jax.envs.metrics import METRIC_PREFIX
from dbcem_jax.storage.run_writer import RunWriter, Snapshot
from dbcem_jax.storage.tables import Evaluation, Row
from dbcem_jax.training.loggers import Logger

_LEADING_COLUMNS = ("iteration", "env_steps")
_MIN_NONFINITE_STEPS = 100


class RunLog:
    def __init__(
        self, name: str, config: RunConfig, writer: RunWriter, snapshot: Snapshot | None
    ) -> None:
        self.name, self._config, self.writer = name, config, writer
        self.loggers: list[Logger] = [writer]
        self.evaluations = [*snapshot.evaluations] if snapshot else []
        self.latest = {row.seed: row for row in self.evaluations}
        self.restored_seconds = snapshot.seconds if snapshot else 0.0
        steps = snapshot.state_arrays["env_steps"].tolist() if snapshot else [0] * len(config.seeds)
        self.restored_steps = dict(zip(config.seeds, steps, strict=True))
        self.has_failed = False
        self._latest_iterations: dict[int, Row] = {}

    def has_reached_target(self, seed: int) -> bool:
        return seed in self.latest and self._config.is_on_target(self.latest[seed].return_mean)

    def get_training_metrics(self, seed: int) -> dict[str, float]:
        row = self._latest_iterations.get(seed, {})
        return {name: np.asarray(value).item() for name, value in row.items() if name != "seed"}

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.evaluations.append(evaluation)
        self.latest[evaluation.seed] = evaluation
        self._log("evaluations", [evaluation.to_row()])

    def add_iterations(self, seed: int, log: Mapping[str, Any]) -> None:
        columns = {name: log[name] for name in (*_LEADING_COLUMNS, *sorted(log))}
        rows = [
            {"seed": seed}
            | {
                name: int(value) if value.dtype == bool else value
                for name, value in zip(columns, values, strict=True)
                if not (name.startswith(METRIC_PREFIX) and np.isnan(value))
            }
            for values in zip(*columns.values(), strict=True)
        ]
        self._latest_iterations[seed] = rows[-1]
        self._log("iterations", rows)

    def find_problem(self, seed: int, log: Mapping[str, Any], previous_steps: int) -> str | None:
        """Says why these iterations show that the run cannot continue."""
        steps, nonfinite_counts = log["env_steps"], log.get("nonfinite_episode_count", -1)
        losses = [n for n in log if n.endswith("_loss") and not n.startswith(METRIC_PREFIX)]
        if not all(np.isfinite(log[name]).all() for name in losses):
            problem = f"seed {seed} diverged before step {steps[-1]:,}: a loss is not finite."
            cure = "Start a new run with lower learning rates."
        elif np.any((nonfinite_counts == steps) & (steps >= _MIN_NONFINITE_STEPS)):
            problem = f"every step of seed {seed} has given NaN or infinity."
            cure = "Check the environment's observations and rewards."
        elif steps[-1] <= previous_steps:
            problem = f"env_steps of seed {seed} did not increase in {len(steps)} iterations."
            cure = "The algorithm's step must add the steps that it takes."
        else:
            return None
        return f"{problem} {self.writer.describe_stored()} {cure}"

    def record_failure(self, problem: str) -> None:
        self.has_failed = True
        self.writer.write_failure(problem)

    def _log(self, table: str, rows: Sequence[Row]) -> None:
        for logger in self.loggers:
            logger.log(table, rows)

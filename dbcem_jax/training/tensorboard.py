"""Mirrors a run's settings and its two tables into TensorBoard, with a directory for each seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dbcem_jax.config.fields import format_value
from dbcem_jax.errors import require_extra
from dbcem_jax.storage.stored_config import StoredConfig

with require_extra("tensorboard"):
    from tensorboardX import SummaryWriter, summary


class TensorBoardLogger:
    def __init__(
        self, directory: Path, steps_by_seed: Mapping[int, int], config: StoredConfig
    ) -> None:
        # A resumed run hides whatever was logged after its checkpoint.
        self._writers = {
            seed: SummaryWriter(str(directory / f"seed_{seed}"), purge_step=steps + 1)
            for seed, steps in steps_by_seed.items()
        }
        names = {"env": config.env or "custom", "algo": config.algo, "preset": config.preset}
        values = {
            name: value if isinstance(value, int | float | str) else format_value(value)
            for name, value in config.settings.items()
        }
        for seed, writer in self._writers.items():
            # `add_hparams` would write into another directory than that of the seed's scalars.
            hparams = names | values | {"seed": seed}
            for event in summary.hparams(hparams, {"evaluations/return_mean": 0}):
                writer.file_writer.add_summary(event)

    def log(self, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            for name in row.keys() - {"seed", "env_steps"}:
                self._writers[row["seed"]].add_scalar(
                    f"{table}/{name}", row[name], row["env_steps"]
                )

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

"""Reads and writes a run's CSV tables, also after a spreadsheet has saved them."""

import codecs
import csv
import dataclasses
import io
import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dbcem_jax.envs.metrics import METRIC_PREFIX
from dbcem_jax.errors import InputError
from dbcem_jax.storage.atomic_write import write_atomically
from dbcem_jax.storage.migrations import RENAMED_COLUMNS

type Row = Mapping[str, Any]

_KEY_COLUMNS = ("seed", "env_steps")


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A row of `evaluations.csv`."""

    seed: int
    env_steps: int
    seconds: float
    """Wall-clock time since the run's start, with start-up, compiling and evaluation."""
    return_mean: float
    return_std: float
    nonfinite_episode_count: int = 0
    """Episodes that ended on NaN or infinity. Each scores at most the worst finite one."""
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """The environment's own, such as "is_success": means of the episodes' final values."""

    @classmethod
    def from_row(cls, row: Row) -> "Evaluation":
        metrics = {
            name.removeprefix(METRIC_PREFIX): float(value)
            for name, value in row.items()
            if name.startswith(METRIC_PREFIX) and isinstance(value, int | float)
        }
        values = {name: convert(row.get(name) or 0) for name, convert in _COLUMN_TYPES.items()}
        return cls(**values, metrics=metrics)

    def to_row(self) -> dict[str, Any]:
        return build_row({name: getattr(self, name) for name in [*_COLUMN_TYPES, "metrics"]})


_COLUMN_TYPES: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Evaluation)[:-1]}


def build_row(fields: Row) -> dict[str, Any]:
    """Replaces the field "metrics" by a column for each."""
    metrics = {METRIC_PREFIX + name: value for name, value in fields["metrics"].items()}
    return {name: value for name, value in fields.items() if name != "metrics"} | metrics


def read_evaluations(path: Path) -> list[Evaluation]:
    """In order of steps, whatever the file's order."""
    rows = {(row["seed"], row["env_steps"]): row for row in read_table(path, [*_COLUMN_TYPES][:-1])}
    return sorted(map(Evaluation.from_row, rows.values()), key=lambda row: row.env_steps)


def read_table(path: Path, required: Sequence[str] = _KEY_COLUMNS) -> list[dict[str, Any]]:
    """The rows, with None in each empty cell. A missing file has no rows."""
    try:
        return parse_table(path.read_bytes(), required)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a table of numbers: {error}.") from error


def parse_table(content: bytes, required: Sequence[str] = _KEY_COLUMNS) -> list[dict[str, Any]]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    text = re.sub(r"\A\s*(sep=.\s*)?", "", text)  # A hint for Excel.
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    header = [RENAMED_COLUMNS.get(name, name) for name in map(_parse_name, next(lines, []))]
    if header and (missing := [name for name in required if name not in header]):
        raise ValueError(f"its first row has no column {missing[0]}")
    cell_rows = [(lines.line_num, cells) for cells in lines if any(map(str.strip, cells))]
    if cell_rows and not text.endswith(("\n", "\r")):
        cells = cell_rows[-1][1]
        if len(cells) < len(header) or not cells[-1]:  # A kill interrupted this row.
            cell_rows.pop()
    rows = []
    for number, cells in cell_rows:
        try:
            if any(map(str.strip, cells[len(header) :])):
                raise ValueError("it has more cells than the header")
            pairs = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
            row = {name: _parse_cell(name, cell, delimiter) for name, cell in pairs if name}
            if empty := [name for name in required if row[name] is None]:
                raise ValueError(f"{empty[0]} is empty")
        except ValueError as error:
            raise ValueError(f"in line {number}, {error}") from None
        rows.append(row)
    return rows


def _parse_name(name: str) -> str:
    normalized = re.sub(r"\s+", "_", name.strip().lower())
    return normalized if normalized in _COLUMN_TYPES else name.strip()


def _parse_cell(name: str, cell: str, delimiter: str) -> int | float | str | None:
    if not (text := cell.strip().replace("−", "-")):
        return None
    # 5.000 steps, and a quoted 1,234, may have a thousands separator or a decimal one.
    separators = "[.,]" if name in _KEY_COLUMNS else "," if delimiter == "," else "(?!)"
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}{separators}\d{{3}}", text):
        raise ValueError(f"{name} is {text!r}. Save it without thousands separators")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        if name not in _COLUMN_TYPES:  # It may be the user's own column of remarks.
            return cell
        raise ValueError(f"{name} is {text!r}, expected a number") from None
    is_integer = math.isfinite(value) and re.fullmatch(r"-?\d+", text)
    return int(value) if is_integer else value


class TableWriter:
    """Appends rows. If another program has changed the file, it first restores the format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []
        self._signature: tuple[int, int] | None = None

    def append(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        if self._signature != self._get_signature() or set().union(*rows) - set(self._columns):
            self.rewrite([*self._read_rows(), *rows])
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerows(rows)
        self._signature = self._get_signature()

    def retain(self, keep_fn: Callable[[Row], bool]) -> None:
        self.rewrite(list(filter(keep_fn, self._read_rows())))

    def rewrite(self, rows: Sequence[Row]) -> None:
        self._columns = list({name: None for row in rows for name in row})
        with (
            write_atomically(self.path) as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            if rows:
                writer.writeheader()
            writer.writerows(rows)
        self._signature = self._get_signature()

    def _read_rows(self) -> Sequence[Row]:
        try:
            return parse_table(self.path.read_bytes())
        except FileNotFoundError:
            return []
        except (ValueError, csv.Error) as error:
            names = (f"{self.path.stem}.unreadable-{number}.csv" for number in itertools.count(1))
            backup = next(p for p in map(self.path.with_name, names) if not p.exists())
            self.path.rename(backup)
            message = "%s is not a table of numbers (%s), so it was moved to %s."
            logging.getLogger(__name__).warning(message, self.path, error, backup.name)
            return []

    def _get_signature(self) -> tuple[int, int]:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_size, status.st_mtime_ns) if status else (-1, -1)

"""The content of `config.json`, and the identity of the experiment that it describes."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dbcem_jax.config.fields import build_dataclass, flatten_dataclass, get_settings
from dbcem_jax.config.run import RunConfig
from dbcem_jax.errors import InputError
from dbcem_jax.storage.migrations import FORMAT_VERSION, migrate_config


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies an object that the user supplied."""

    name: str
    digest: str
    """Of its bytecode and of the values that it reads."""
    python: str
    """The version that compiled that bytecode."""
    parts: dict[str, str] = dataclasses.field(default_factory=dict)
    """A digest for each function and variable that it reads."""

    def describe_change(self, other: "Fingerprint") -> str:
        names = sorted({name for name, _ in self.parts.items() ^ other.parts.items()})
        return f" (in {', '.join(names[:8])}{', ...' * (len(names) > 8)})" if names else ""

    def matches(self, other: "Fingerprint") -> bool:
        return (
            self.digest == other.digest if self.python == other.python else self.name == other.name
        )


@dataclasses.dataclass(frozen=True)
class DeviceDescription:
    platform: str
    kind: str
    count: int
    collector_platform: str | None = None
    num_threads: int | None = None
    concurrent: bool | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredConfig:
    format_version: int = FORMAT_VERSION
    algo: str
    preset: str
    env: str | None
    engine: str | None
    time_limit: int
    run: RunConfig
    """Its fields are at the top level of the file."""
    settings: dict[str, Any]
    explicit_settings: list[str]
    """Those that the user chose."""
    fingerprints: dict[str, Fingerprint] | None
    """By part, such as "env" or "actor". None for a run of format 1 or 2."""
    custom_networks: bool
    spaces: dict[str, Any] | None
    """None for a run of format 1 or 2."""
    device: DeviceDescription
    versions: dict[str, str]

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        del values["run"]
        return values | flatten_dataclass(self.run)

    @classmethod
    def from_json(cls, values: Any, path: Path) -> "StoredConfig":
        import pydantic

        try:
            require_known_format(values["format_version"], path)
            values = migrate_config(values)
            run = build_dataclass(RunConfig, {k: values[k] for k in get_settings(RunConfig)})
            return pydantic.TypeAdapter(cls).validate_python({**values, "run": run})
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            problem = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (TypeError, AttributeError) as error:
            problem = f"a value has the wrong type: {error}"
        except InputError as error:
            if str(path) in str(error):
                raise
            problem = str(error).rstrip(".")
        raise InputError(f"{path} is corrupt ({problem}). Correct it, or restore it from a copy.")

    @property
    def has_custom_parts(self) -> bool:
        """Whether networks, optimizers or schedules were given as Python objects."""
        return self.custom_networks or bool(set(self.fingerprints or ()) - {"env", "algo"})

    @property
    def task_identity(self) -> dict[str, Any]:
        """Runs are of the same task if this is equal."""
        identity = {"env": self.env, "time_limit": self.time_limit}
        return identity | self._get_digests(is_task=True)

    @property
    def method_identity(self) -> dict[str, Any]:
        """Runs are of the same method if this is equal."""
        identity = {"algo": self.algo, "engine": self.engine, **self.settings}
        identity |= {"init_from": self.run.init_from} if self.run.init_from else {}
        return identity | self._get_digests(is_task=False)

    def _get_digests(self, is_task: bool) -> dict[str, str]:
        items = (self.fingerprints or {}).items()
        return {f"{part} code": f.digest for part, f in items if (part == "env") == is_task}


def find_differences(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[str]:
    """Describes each key of `expected` whose value differs. Floats are compared in float32."""

    def normalize(value: Any) -> Any:
        return np.float32(value) if isinstance(value, float) else json.dumps(value)

    return [
        f"{name} is {actual.get(name)!r}, expected {value!r}"
        for name, value in expected.items()
        if normalize(value) != normalize(actual.get(name)) and value != actual.get(name)
    ]


def require_known_format(version: Any, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise InputError(
            f"format_version in {path} must be a whole number from 1, not {version!r}."
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this dbcem-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade dbcem-jax."
        )

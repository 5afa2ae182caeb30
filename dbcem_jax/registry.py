"""The algorithms and environments that have a name, built in or not. It imports no JAX."""

import dataclasses
import importlib.metadata
import logging
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dbcem_jax.config import algorithms as configs
from dbcem_jax.config.algorithms import Config, Hyperparams
from dbcem_jax.config.fields import (
    Setting,
    get_settings,
    validate_settings,
)
from dbcem_jax.config.presets import SUBTABLES, load_presets, override_presets, select_preset
from dbcem_jax.config.resolution import EnvProperties, resolve_settings
from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.types import Settings

DEFAULT_ALGORITHM, DEFAULT_PRESET = "dbcem-td3", "fast"
TASKS = ("Ant", "HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Humanoid")
ENV_FAMILIES = {
    "gym": "gymnasium:make_gymnasium",
    "brax": "brax:make_brax",
    "playground": "playground:make_playground",
    "gymnax": "gymnax:make_gymnax",
    "atari": "atari:make_atari",
}
"""By prefix, the adapter's module and function."""
_ALGORITHM_GROUP, _ENV_GROUP = "dbcem_jax.algorithms", "dbcem_jax.envs"
_SUMMARIES = {
    "dbcem-td3": "CEM over an actor buffer, TD3 over a critic buffer",
    "cem-td3": "CEM, with half of each generation trained by one critic",
    "td3": "twin delayed deterministic policy gradients",
    "ddpg": "TD3 with one Q network, no target noise and no delay",
    "sac": "soft actor-critic with a learned temperature",
    "erl": "a genetic algorithm beside a gradient learner",
    "pderl": "ERL with distillation crossover and proximal mutation",
    "cerl": "ERL with four learners of different discounts",
    "cem": "the cross-entropy method; no gradients",
    "ncnes": "natural evolution strategies that repel each other; no gradients",
}

type Builder = Callable[..., Any] | str
"""A callable, or its `module:name`, which is imported on first use."""


@dataclasses.dataclass(frozen=True, eq=False)
class AlgorithmSpec:
    """A registered algorithm. `register_algorithm` describes the fields."""

    name: str
    build: Builder
    config_type: type[Config]
    hyperparams_type: type[Hyperparams]
    presets: Mapping[str, Settings]
    summary: str

    @property
    def settings(self) -> dict[str, Setting]:
        return get_settings(self.config_type, self.hyperparams_type)

    def validate(self, values: Settings) -> dict[str, Any]:
        for name in values.keys() - self.settings.keys():
            if hint := self.explain_unknown_setting(name):
                raise InputError(hint)
        return validate_settings(values, self.config_type, self.hyperparams_type)

    def explain_unknown_setting(
        self, name: str, format_fn: Callable[[str], str] = str
    ) -> str | None:
        # For a name that another library, or another algorithm, uses.
        if matches := [format_fn(s.name) for s in self.settings.values() if name in s.known_as]:
            return f"unknown setting {format_fn(name)!r}. Did you mean {' or '.join(matches)}?"
        if name in _get_all_setting_names().keys() - self.settings.keys():
            return f"{self.name} has no setting {name}. See `dbcem list {self.name}`."
        return None

    def resolve(
        self,
        preset: str,
        env_name: str | None = None,
        overrides: Settings | None = None,
        budget: int | None = None,
        env: EnvProperties = EnvProperties(),  # noqa: B008
    ) -> tuple[Config, Hyperparams]:
        if preset not in self.presets:
            raise make_unknown_name_error("preset", preset, self.presets)
        table, name = select_preset(self.presets, preset), env_name or ""
        task = "atari" if name.startswith("atari:") else re.sub(r"-v\d+$", "", name)
        env_presets = _envs[name.lower()].presets if name.lower() in _envs else {}
        layers = [
            table.get("tasks", {}).get(task, {}),
            select_preset(env_presets, preset),
            overrides or {},
        ]
        return resolve_settings(self.config_type, self.hyperparams_type, table, layers, budget, env)


@dataclasses.dataclass(frozen=True, eq=False)
class EnvSpec:
    """A registered environment. `register_env` describes the fields."""

    name: str
    build: Builder
    kwargs: Mapping[str, Any]
    presets: Mapping[str, Settings]


_algorithms: dict[str, AlgorithmSpec] = {}
_envs: dict[str, EnvSpec] = {}
_built_in_names: set[str] = set()
_import_paths: dict[str, str] = {}


def register_algorithm(
    name: str,
    *,
    build: Builder | None = None,
    base: str | None = None,
    config_type: type[Config] | None = None,
    hyperparams_type: type[Hyperparams] | None = None,
    presets: Mapping[str, Settings] | None = None,
    summary: str = "",
) -> AlgorithmSpec:
    """Makes an algorithm available to `make_algorithm`, `resume` and the command.

    Args:
        name: What runs are stored and compared under. Registering it again replaces it, unless
            it is built in.
        build: Maps a `BuildContext` to `AlgorithmFunctions`. It may be given as "module:name".
        base: A registered algorithm that supplies every argument that is left out. Its presets
            are merged with `presets`.
        config_type: A frozen dataclass that extends `Config`.
        hyperparams_type: A frozen dataclass of floats that extends `Hyperparams`.
        presets: Settings by preset name. "fast" is the default, and always exists.
            "large" starts from it.
        summary: One line for `dbcem list`.

    Returns:
        The spec. Assign it to a module attribute to use it as `--algo module:attribute`.
    """
    name = _validate_name(name).lower()
    parent = AlgorithmSpec(name, "", Config, Hyperparams, {DEFAULT_PRESET: {}}, "")
    parent = get_algorithm_spec(base) if base else parent
    spec = AlgorithmSpec(
        name,
        build or parent.build,
        _validate_type("config_type", config_type or parent.config_type, Config),
        _validate_type(
            "hyperparams_type", hyperparams_type or parent.hyperparams_type, Hyperparams
        ),
        override_presets(parent.presets, presets or {}),
        summary,
    )
    if not spec.build:
        raise InputError(f"algorithm {name!r} needs build= or base=.")
    hyperparams = get_settings(spec.hyperparams_type)
    for field in hyperparams.values():
        if field.item_type is not float or field.is_tuple or field.path != field.name:
            raise InputError(
                f"hyperparameter {field.name} of {name!r} must be a float field, because it is "
                "traced. Move it to config_type."
            )
    for duplicate in hyperparams.keys() & get_settings(spec.config_type):
        raise InputError(f"{duplicate} is in both config_type and hyperparams_type of {name!r}.")
    for table in (presets or {}).values() if _built_in_names else ():
        for values in (table, table.get("many_envs", {}), *table.get("tasks", {}).values()):
            spec.validate({key: value for key, value in values.items() if key not in SUBTABLES})
    _algorithms[name] = spec
    return spec


def register_env(
    name: str,
    *,
    build: Builder,
    kwargs: Mapping[str, Any] | None = None,
    presets: Mapping[str, Settings] | None = None,
) -> EnvSpec:
    """Makes an environment available to `make_env`, `resume` and the command.

    Args:
        name: What runs are stored and compared under. Registering it again replaces it, unless
            it is built in.
        build: Returns a new Gymnasium, Brax or `Env` environment. It may be given as
            "module:name".
        kwargs: Passed to `build`.
        presets: Settings by preset name, such as `{"fast": {"discount": 0.995}}`. Each algorithm
            takes those that it has.

    Returns:
        The spec. Assign it to a module attribute to use it as `--env module:attribute`.
    """
    for preset, table in (presets or {}).items():
        known_presets = {key: None for spec in _algorithms.values() for key in spec.presets}
        if preset not in known_presets:
            raise make_unknown_name_error("preset", preset, known_presets)
        for key in table.keys() - _get_all_setting_names():
            raise make_unknown_name_error("setting", key, _get_all_setting_names())
    spec = EnvSpec(_validate_name(name), build, kwargs or {}, presets or {})
    _envs[name.lower()] = spec
    return spec


def get_algorithm_spec(name: str) -> AlgorithmSpec:
    """Looks up a registered name, an entry point, or `module:attribute`."""
    if ":" in name:
        spec = import_attribute(name)
        if not isinstance(spec, AlgorithmSpec):
            raise InputError(
                f"{name} is a {type(spec).__name__}. Name the attribute that holds the result of "
                "dbcem_jax.register_algorithm."
            )
        return spec
    if spec := _find_spec(name, _algorithms, _ALGORITHM_GROUP):
        return spec
    raise make_unknown_name_error("algorithm", name, list_algorithms())


def get_env_spec(name: str) -> EnvSpec:
    """Looks up a registered name or an entry point. A task's bare name is its v4."""
    if match := re.fullmatch(rf"({'|'.join(TASKS)})(-v[23])?", name, re.IGNORECASE):
        spec = _envs[f"{match[1].lower()}-v4"]
        if match[2]:
            logging.getLogger(__name__).warning("%s needs mujoco-py; using %s.", name, spec.name)
        return spec
    if found := _find_spec(name, _envs, _ENV_GROUP):
        return found
    error = make_unknown_name_error("environment", name.lower(), list_envs())
    prefixes = ", ".join(f"{family}:NAME" for family in ENV_FAMILIES)
    raise InputError(f"{error} Others go by {prefixes} or module:function.")


def list_algorithms() -> dict[str, str]:
    """The summaries by name. Entry points are listed without being imported."""
    plugins = importlib.metadata.entry_points(group=_ALGORITHM_GROUP)
    summaries = {name: spec.summary for name, spec in _algorithms.items()}
    return summaries | {p.name: f"from {p.module}" for p in plugins if p.name not in summaries}


def list_envs() -> list[str]:
    names = [name.removesuffix("-v4") if name in _built_in_names else name for name in _envs]
    return list(dict.fromkeys([*names, *importlib.metadata.entry_points(group=_ENV_GROUP).names]))


def split_env_name(name: str) -> tuple[str, str]:
    """Splits `gym:ID` and the like into the family and the rest. Other names have family ""."""
    family, colon, rest = name.partition(":")
    return (family.lower(), rest) if colon and family.lower() in ENV_FAMILIES else ("", name)


def is_import_path(name: str) -> bool:
    """Whether using this name imports the module that it names."""
    return ":" in split_env_name(name)[1]


def get_import_path(name: str) -> str | None:
    """The `module:attribute` by which this process found a registered name, if any."""
    return _import_paths.get(name)


def is_built_in(name: str | None) -> bool:
    return (name or "").lower() in _built_in_names


def load_builder(build: Builder) -> Callable[..., Any]:
    return import_attribute(build) if isinstance(build, str) else build


def import_attribute(path: str) -> Any:
    """Imports `module:attribute`, also from the working directory."""
    module_name, _, attribute = path.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]):
        raise InputError(f"{path!r} is not of the form module:function, such as my_robot:make.")
    if str(Path.cwd()) not in sys.path:  # An installed command does not search it by itself.
        sys.path.append(str(Path.cwd()))
    try:
        module = pkgutil.resolve_name(f"{module_name}:")
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"there is no module {module_name!r} in {Path.cwd()}. Run from the directory that "
            "holds it, or install it."
        ) from error
    if not hasattr(module, attribute):
        names = [name for name in vars(module) if not name.startswith("_")]
        raise make_unknown_name_error(f"attribute of {module_name}", attribute, names)
    if isinstance(value := getattr(module, attribute), AlgorithmSpec | EnvSpec):
        _import_paths[value.name] = path
    return value


def _find_spec[T](name: str, specs: dict[str, T], group: str) -> T | None:
    for plugin in () if name.lower() in specs else importlib.metadata.entry_points(group=group):
        if plugin.name.lower() == name.lower():
            plugin.load()
            if name.lower() not in specs:
                raise InputError(f"importing {plugin.value} did not register {plugin.name!r}.")
    return specs.get(name.lower())


def _get_all_setting_names() -> dict[str, None]:
    return {name: None for spec in _algorithms.values() for name in spec.settings}


def _validate_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w./-]*", name):
        raise InputError(f"name must consist of letters, digits and . / - _, not {name!r}.")
    if is_built_in(name) or is_built_in(f"{name}-v4"):
        raise InputError(f"{name!r} is built in. Register yours under another name.")
    return name


def _validate_type[T](argument: str, owner: type[T], base: type) -> type[T]:
    is_subclass = isinstance(owner, type) and issubclass(owner, base)
    # Without its own decorator, a subclass's fields would be ignored.
    if not is_subclass or "__dataclass_fields__" not in vars(owner):
        raise InputError(
            f"{argument} must extend dbcem_jax.{base.__name__}, and be decorated with "
            f"@dataclasses.dataclass(frozen=True), unlike {owner!r}."
        )
    return owner


def _register_built_ins() -> None:
    for name, module, config_type, hyperparams_type in (
        ("dbcem-td3", "dbcem_td3", configs.DbcemConfig, configs.DbcemHyperparams),
        ("cem-td3", "cem_td3", configs.CemTd3Config, configs.CemTd3Hyperparams),
        ("td3", "single_agent", configs.Td3Config, configs.Td3Hyperparams),
        ("ddpg", "single_agent", configs.Td3Config, configs.Td3Hyperparams),
        ("sac", "single_agent", configs.OffPolicyConfig, configs.SacHyperparams),
        ("erl", "erl", configs.ErlConfig, configs.Td3Hyperparams),
        ("pderl", "pderl", configs.PderlConfig, configs.Td3Hyperparams),
        ("cerl", "cerl", configs.CerlConfig, configs.CerlHyperparams),
        ("cem", "cem", configs.CemConfig, configs.CemHyperparams),
        ("ncnes", "ncnes", configs.NcnesConfig, configs.NcnesHyperparams),
    ):
        function = "build_td3" if name == "ddpg" else f"build_{name.replace('-', '_')}"
        register_algorithm(
            name,
            build=f"dbcem_jax.algorithms.{module}:{function}",
            config_type=config_type,
            hyperparams_type=hyperparams_type,
            presets=load_presets(name),
            summary=_SUMMARIES[name],
        )
    for version in (4, 5):
        for task in TASKS:
            build = f"dbcem_jax.envs.mujoco.locomotion:{task}"
            register_env(f"{task}-v{version}", build=build, kwargs={"version": version})
    _built_in_names.update(_algorithms, _envs)


_register_built_ins()

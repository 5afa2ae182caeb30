"""Declares settings as dataclass fields, validates them, and maps flat names to nested fields.

Pydantic is imported on the first validation, so `--help` does not wait for it.
"""

import dataclasses
import functools
import operator
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, cast

from dbcem_jax.errors import InputError, make_unknown_name_error
from dbcem_jax.types import Settings

# Counts are int32 on the device. The rest of the range is headroom for the last iteration.
MAX_COUNT = 2_000_000_000
_MAX_FLOAT = 1e30
_EXPECTED_TYPES = {
    int: "a whole number, such as 3 or 1e6",
    float: "a number, such as 0.5",
    bool: "true or false",
    str: "text",
}
_BOUND_PHRASES = {"ge": "at least", "gt": "above", "le": "at most"}


def setting[T](
    default: T,
    description: str,
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    name: str | None = None,
    known_as: Iterable[str] = (),
) -> T:
    """Declares a dataclass field as a setting, which gets a flag and is validated.

    The field's type is `int`, `float`, `bool`, `str` or a `Literal`, a tuple of one of those, or
    any of these or `None`. In a tuple, the bounds apply to each item.

    Args:
        default: The value if neither a preset nor the user gives one.
        description: The flag's help text.
        ge: Inclusive lower bound.
        gt: Exclusive lower bound.
        le: Inclusive upper bound.
        name: The flat name for flags and keywords, if it is not the field's own.
        known_as: What other libraries call it. These are suggestions in errors, not aliases.

    Returns:
        The field.
    """
    bounds = {key: value for key, value in dict(ge=ge, gt=gt, le=le).items() if value is not None}  # noqa: C408
    metadata = {"description": description, "bounds": bounds, "known_as": tuple(known_as)}
    return dataclasses.field(default=default, metadata={"setting": metadata, "flat_name": name})


@dataclasses.dataclass(frozen=True)
class Setting:
    """One leaf of a config dataclass."""

    name: str
    path: str
    default: Any
    item_type: Any
    is_tuple: bool
    is_optional: bool
    description: str = ""
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    known_as: tuple[str, ...] = ()

    @property
    def flag(self) -> str:
        return format_flag(self.name)

    @property
    def choices(self) -> tuple[str, ...]:
        is_literal = typing.get_origin(self.item_type) is Literal
        return typing.get_args(self.item_type) if is_literal else ()

    def validate(self, value: Any) -> Any:
        """Converts `value`, which may be text, to the setting's type."""
        if self.is_optional and str(value).lower() == "none":
            return None
        if not self.is_tuple:
            return self._validate_item(value)
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        if not (items := tuple(map(self._validate_item, items))):
            raise InputError(f"{self.name} is empty. Give at least one value.")
        return items

    def _validate_item(self, value: Any) -> Any:
        import pydantic

        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            context = error.errors()[0].get("ctx", {})
            if self.choices:
                raise make_unknown_name_error(self.name, str(value), self.choices) from None
            for key in _BOUND_PHRASES.keys() & context.keys():
                limit = f"{_BOUND_PHRASES[key]} {context[key]:,.10g}"
                raise InputError(f"{self.name} must be {limit}, not {value}.") from None
            expected = _EXPECTED_TYPES.get(self.item_type, f"of type {self.item_type}")
            raise InputError(f"{self.name} must be {expected}, not {value!r}.") from None

    @functools.cached_property
    def _adapter(self) -> Any:
        import pydantic

        metadata: list[Any] = []
        if self.choices:
            metadata = [pydantic.BeforeValidator(lambda value: str(value).lower())]
        elif self.item_type in (int, float):
            bounds: Any = {"le": MAX_COUNT if self.item_type is int else _MAX_FLOAT, **self.bounds}
            metadata = [pydantic.Field(**bounds), pydantic.BeforeValidator(_parse_number)]
        hint: Any = Annotated[self.item_type, *metadata] if metadata else self.item_type
        return pydantic.TypeAdapter(hint, config={"allow_inf_nan": False})


def _parse_number(value: Any) -> float | None:
    """Pydantic would reject "1e6" as an integer, and accept True as a number."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, OverflowError):
        return None


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_value(value: Any) -> str:
    """Formats a value as it is typed after its flag."""
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()


def get_settings(*owners: type) -> dict[str, Setting]:
    """The settings of these dataclasses and of their nested groups, by flat name."""
    return {s.name: s for owner in owners for s in _list_settings(cast(Any, owner))}


@functools.cache
def _list_settings(owner: Any) -> list[Setting]:
    return list(_iterate_settings(owner, None, ""))


def _iterate_settings(owner: Any, defaults: Any, prefix: str) -> Iterable[Setting]:
    hints = typing.get_type_hints(owner)
    for field in dataclasses.fields(owner):
        hint, default = hints[field.name], getattr(defaults, field.name, field.default)
        if dataclasses.is_dataclass(hint):
            yield from _iterate_settings(hint, default, f"{prefix}{field.name}.")
            continue
        if default is dataclasses.MISSING:
            raise InputError(f"setting {field.name} of {owner.__name__} needs a default value.")
        is_optional = types.NoneType in typing.get_args(hint)
        hint = typing.get_args(hint)[0] if is_optional else hint
        is_tuple = typing.get_origin(hint) is tuple
        yield Setting(
            field.metadata.get("flat_name") or field.name,
            prefix + field.name,
            default,
            typing.get_args(hint)[0] if is_tuple else hint,
            is_tuple,
            is_optional,
            **field.metadata.get("setting", {}),
        )


def validate_settings(values: Settings, *owners: type) -> dict[str, Any]:
    """Converts flat `values` to the types that `owners` declare, and checks their bounds."""
    settings = get_settings(*owners)
    for name in values:
        if name not in settings:
            raise make_unknown_name_error("setting", name, settings)
    return {name: settings[name].validate(value) for name, value in values.items()}


def build_dataclass[T](owner: type[T], values: Settings) -> T:
    """Builds `owner` and its groups from those of the flat `values` that it declares."""
    settings = get_settings(owner).values()
    leaves = {s.path: s.validate(values.get(s.name, s.default)) for s in settings}

    def build(group: Any, prefix: str) -> Any:
        hints = typing.get_type_hints(group)
        paths = {field.name: prefix + field.name for field in dataclasses.fields(group)}
        return group(
            **{
                name: leaves[path] if path in leaves else build(hints[name], f"{path}.")
                for name, path in paths.items()
            }
        )

    return build(owner, "")


def flatten_dataclass(instance: Any) -> dict[str, Any]:
    """Inverts `build_dataclass`."""
    settings = get_settings(type(instance))
    return {name: operator.attrgetter(s.path)(instance) for name, s in settings.items()}

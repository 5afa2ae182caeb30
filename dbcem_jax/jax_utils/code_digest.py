"""Hashes functions, classes and the objects that hold them.

A digest covers the user's own bytecode, and the constants, closures, globals and environment
variables that it reads. So comments and formatting do not change it.
Installed packages count by name.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
# These depend on the scope in which a function was defined.
_SCOPE_OPCODES = ("PUSH_NULL", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG", "NOP", "RESUME")
_MAX_DEPTH, _MAX_NAMED_KEYS = 60, 100


class Digest(NamedTuple):
    value: str
    parts: dict[str, str]
    """By the name of each function and variable, so that a difference can be named."""


def compute_digest(value: Any) -> Digest:
    """An object with a `get_user_code` method counts as what that returns."""
    value = value.get_user_code() if hasattr(type(value), "get_user_code") else value
    if isinstance(value, Digest):
        return value
    visited: dict[int, Any] = {}
    digest, parts = _hash(value, visited), dict[str, str]()
    for owner in visited.values():
        for name, part in _get_named_parts(owner).items():
            if (
                isinstance(part, dict)
                and len(part) <= _MAX_NAMED_KEYS
                and set(map(type, part)) == {str}
            ):
                parts |= {f"{name}[{key!r}]": _hash(item, {}) for key, item in part.items()}
            elif not callable(part) and not isinstance(part, types.ModuleType | property):
                parts[name] = _hash(part, {})
    # Short enough that a secret cannot be recovered from its own digest.
    return Digest(digest, {name: part[:4] for name, part in parts.items()})


def _hash(value: Any, visited: dict[int, Any]) -> str:
    tokens = "\0".join(_tokenize(value, visited, _MAX_DEPTH))
    return hashlib.sha256(tokens.encode(errors="replace")).hexdigest()[:16]


def _get_named_parts(owner: Any) -> dict[str, Any]:
    if isinstance(owner, types.FunctionType) and not _is_library_function(owner):
        return {owner.__qualname__: owner.__code__, **_get_function_parts(owner)[-1]}
    if isinstance(owner, type) and not _is_library(owner):
        return {f"{owner.__name__}.{k}": v for k, v in _get_class_parts(owner)[-1].items()}
    return {}


def _tokenize(value: Any, visited: dict[int, Any], depth: int) -> Iterator[str]:
    if isinstance(value, str):  # An absolute path changes when a project moves.
        yield repr(os.path.basename(value) if os.path.isabs(value) else value)
    elif value is None or isinstance(value, int | float | complex | bytes | slice | range):
        yield repr(value)
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
        content = b"" if array.dtype.hasobject else array.tobytes()
        yield f"{array.dtype}{array.shape}{hashlib.sha256(content).hexdigest()}"
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(item) for item in value if isinstance(item, str | int | float))
    elif depth and (isinstance(value, tuple) or id(value) not in visited):
        visited[id(value)] = value  # The reference keeps its id from being reused.
        for part in _get_parts(value):
            yield from _tokenize(part, visited, depth - 1)
        yield "end"


def _get_parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return [] if value is os.environ else list(value.items())
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.CodeType):
        return _get_instructions(value)
    if isinstance(value, type):
        return _get_class_parts(value)
    if hasattr(type(value), "get_user_code") and (code := value.get_user_code()) is not value:
        return [code]
    if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        return [value.__wrapped__ if inspect.ismemberdescriptor(wrapped) else wrapped]
    if isinstance(value, types.FunctionType):
        return _get_function_parts(value)
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if f.name != "parent"]
        return [type(value), {name: getattr(value, name, None) for name in names}]
    is_data = isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace"
    if is_data or not _is_library(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    name = getattr(value, "__name__", None) if callable(value) else None
    return [type(value), name if isinstance(name, str) else None]


def _get_function_parts(function: Any) -> list[Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is unassigned.
            closure[name] = cell.cell_contents
    if _is_library_function(function):
        return [function.__qualname__, closure]
    scope = {**function.__globals__, **closure}
    names = _get_loaded_names(function.__code__, _NAME_LOADS)
    values = {name: scope[name] for name in names if name in scope and not name.startswith("__")}
    attributes = _get_loaded_names(function.__code__, ("LOAD_ATTR",))
    if {"environ", "getenv"} & {*names, *attributes}:
        constants = [c for c in function.__code__.co_consts if isinstance(c, str)]
        values |= {f"${name}": os.environ[name] for name in constants if name in os.environ}
    for name, module in list(values.items()):
        if isinstance(module, types.ModuleType) and not _is_library(module):
            values[name] = {key: vars(module)[key] for key in attributes if key in vars(module)}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, values]


def _get_class_parts(cls: type) -> list[Any]:
    if _is_library(cls):
        return [cls.__qualname__]
    # Other private attributes are caches and generated code.
    hooks = ("__call__", "__post_init__", *["__init__"] * (not dataclasses.is_dataclass(cls)))
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name in hooks or not name.startswith("_") or (name[1] != "_" and callable(value))
    }
    return [cls.__bases__, attributes]


def _get_instructions(code: types.CodeType) -> list[Any]:
    return [
        (
            "LOAD" if i.opname in _NAME_LOADS else i.opname,
            None if i.opcode in dis.hasjrel else i.argval,
        )
        for i in dis.get_instructions(code)
        if i.opname not in _SCOPE_OPCODES
    ]


def _get_loaded_names(code: types.CodeType, opnames: tuple[str, ...]) -> list[str]:
    names = {i.argval for i in dis.get_instructions(code) if i.opname in opnames}
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return sorted(names.union(*(_get_loaded_names(inner, opnames) for inner in nested)))


def _is_library_function(function: Any) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARY_DIRECTORIES)


def _is_library(value: Any) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    return (getattr(module, "__file__", None) or "<frozen").startswith(_LIBRARY_DIRECTORIES)

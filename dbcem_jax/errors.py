"""The errors that the command prints as one message, with no traceback."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Bad input. The message names the cause and the cure."""


class RunError(RuntimeError):
    """A run cannot continue. The message says what is stored."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Builds the error for a misspelled name, with the nearest known names."""
    known_names = list(known_names)
    words = set(re.split("[-_]", name))
    longer = [known for known in known_names if words <= set(re.split("[-_]", known))]
    similar = difflib.get_close_matches(name, known_names, n=3)
    nearest = longer if 0 < len(longer) <= 3 else similar
    if nearest:
        return InputError(f"unknown {kind} {name!r}. Did you mean {' or '.join(nearest)}?")
    return InputError(f"unknown {kind} {name!r}. Choose from: {', '.join(known_names)}.")


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed. In a clone of dbcem-jax, run: pip install '.[{extra}]'"
        ) from error


@contextlib.contextmanager
def require_opengl() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each OpenGL backend raises its own exception type.
        raise InputError(
            "cannot render without OpenGL. On Debian or Ubuntu, install it with "
            "`apt install libegl1 libgl1-mesa-dri`, or set MUJOCO_GL to an installed backend."
        ) from error

"""Reads the TOML file of `--config`."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from dbcem_jax.errors import InputError


def read_config_file(path: str) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    try:
        content = Path(path).expanduser().read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        table = tomllib.loads("\n".join(text.replace("\r\n", "\n").split("\r")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not valid TOML: {error}. Write lines such as env = "ant" or '
            "discount = 0.99, with straight quotes, and Windows paths in single quotes."
        ) from error
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict):
            raise InputError(f"{path} has a [{key}] section. Put every key at the top level.")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Remove one.")
        if isinstance(value, str) and not value.isprintable():  # "runs\\table" holds a tab.
            raise InputError(f"{key} in {path} has a backslash escape. Use single quotes.")
        values[name] = value
    return values

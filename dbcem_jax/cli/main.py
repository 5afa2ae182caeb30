"""The entry point, and the exit status."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

import absl.logging

from dbcem_jax.cli.parser import parse_arguments
from dbcem_jax.cli.process import report_error, tolerate_closed_pipes
from dbcem_jax.errors import InputError, RunError


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        tolerate_closed_pipes()
    logging.basicConfig(format="%(message)s")
    # Orbax logs a traceback for each failure that it also raises.
    absl.logging.set_verbosity(absl.logging.FATAL)
    sys.unraisablehook = _report_unraisable
    for name in ("asyncio", "concurrent.futures"):
        logging.getLogger(name).addFilter(
            lambda r: not _is_orbax_aftereffect(r.exc_info and r.exc_info[1])
        )
    try:
        options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        options.command_fn(options)
    except (InputError, RunError) as error:
        sys.exit(report_error(error))
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr, flush=True)
        # A normal exit would wait for XLA to finish what it is compiling or computing.
        os._exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    if not _is_orbax_aftereffect(event.exc_value):
        sys.__unraisablehook__(event)


def _is_orbax_aftereffect(error: object) -> bool:
    """After a failed save or load, each of Orbax's other reads and writes fails too."""
    return str(error) == "Event loop is closed" or "OCDBT database" in str(error)

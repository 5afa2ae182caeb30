"""Configures this process and its JAX, and connects it to the other hosts of its run."""

import contextlib
import errno
import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import platformdirs

from dbcem_jax.cli.options import HostOptions
from dbcem_jax.errors import InputError, RunError
from dbcem_jax.jax_utils.cores import get_core_count
from dbcem_jax.jax_utils.host_memory import check_address_space


def configure_jax(seed_count: int = 1) -> None:
    """Settings that belong to the process. The user's own environment variables win."""
    check_address_space()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = platformdirs.user_cache_dir("dbcem-jax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    if "device_count" not in os.environ.get("XLA_FLAGS", ""):
        # A CPU device for each seed or core spreads the work. The spare one keeps XLA's fast
        # matmuls in use: see `training.devices.get_compiler_options`.
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(max(seed_count, get_core_count()) + 1))
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # XLA wakes a helper thread for each matmul. This stops it from interrupting the seed's.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def join_hosts(hosts: HostOptions) -> Iterator[None]:
    if not hosts.coordinator:
        yield
        return
    import jax

    address = hosts.coordinator
    try:
        if address == "auto":
            jax.distributed.initialize()
        else:  # By itself, JAX would listen on every network interface.
            jax.distributed.initialize(
                address, hosts.processes, hosts.process_id, coordinator_bind_address=address
            )
    except ValueError as error:
        raise InputError(
            f"JAX finds no cluster ({error}). Give --coordinator HOST:PORT, --processes and "
            "--process-id."
        ) from error
    # JAX's own handler only notes a preemption, for a checkpoint protocol that is not used here.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A normal exit would wait for the other processes, which are waiting for this one.
    try:
        yield
    except (InputError, RunError) as error:
        os._exit(report_error(error))
    except Exception:
        traceback.print_exc()
        os._exit(1)


def tolerate_closed_pipes() -> None:
    """After `| head` has exited, output is discarded and the run continues."""

    class Output(io.FileIO):
        def write(self, content: Any) -> int:
            try:
                return super().write(content)
            except OSError as error:
                if error.errno not in (errno.EPIPE, errno.EIO):  # EIO is a closed terminal.
                    raise
                return len(content)

    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper) and os.name == "posix":
            buffer = io.BufferedWriter(Output(stream.fileno(), "w", closefd=False))
            options: Any = {"errors": "backslashreplace", "line_buffering": True}
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, **options))


def report_error(error: InputError | RunError) -> int:
    """Prints it, and returns the exit status."""
    print(f"dbcem: error: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1

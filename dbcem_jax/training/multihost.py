"""One run on several hosts, after `jax.distributed.initialize`.

Process 0 is the leader: it alone reads and writes the run's directory, and it tells the others
which program comes next. So they need no shared disk.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dbcem_jax.errors import RunError
from dbcem_jax.training.batch_runner import BatchRunner

# Messages are padded to a multiple of this, so that few lengths are ever compiled for.
_BLOCK_BYTES = 1024


def is_worker_process() -> bool:
    return jax.process_index() > 0


def broadcast_command(command: str, *arguments: Any) -> None:
    """Sends it to the other processes, if there are any, as JSON."""
    if jax.process_count() > 1:
        text = json.dumps([command, *arguments], default=np.ndarray.tolist).encode()
        text += b" " * (-len(text) % _BLOCK_BYTES)
        _broadcast_array(np.array(len(text), np.int32))
        _broadcast_array(np.frombuffer(text, np.uint8))


def receive_command() -> list[Any]:
    """The next command, followed by its arguments."""
    size = _broadcast_array(np.array(0, np.int32))
    return json.loads(_broadcast_array(np.zeros(size, np.uint8)).tobytes())


class LeaderRunner(BatchRunner):
    """Makes every process run each of its programs."""

    def init(self) -> None:
        broadcast_command("init")
        super().init()

    def restore(self, states: Any) -> None:
        broadcast_command("restore")
        super().restore(jax.tree.map(_broadcast_array, states))

    def advance(self, targets: np.ndarray) -> Any:
        broadcast_command("advance", targets)
        return super().advance(targets)

    def start_evaluation(self, policies: Any, counters: np.ndarray, is_due: np.ndarray) -> Any:
        broadcast_command("start_evaluation", counters, is_due)
        return super().start_evaluation(jax.tree.map(_broadcast_array, policies), counters, is_due)

    def get_policies(self) -> Any:
        broadcast_command("get_policies")
        return super().get_policies()


def serve_commands(runner: BatchRunner) -> Any:
    """Mirrors the `LeaderRunner` until the run ends, and returns the last command's arguments."""
    while True:
        command, *arguments = receive_command()
        if command == "end":
            return arguments
        if command == "restore":
            runner.restore(jax.tree.map(_broadcast_array, runner.build_zero_states()))
        elif command == "start_evaluation":
            policies = jax.tree.map(_broadcast_array, runner.build_zero_policies())
            runner.start_evaluation(policies, *map(np.array, arguments))
        else:
            programs: Any = (runner.init, runner.advance, runner.get_policies)
            {program.__name__: program for program in programs}[command](*map(np.array, arguments))


@contextlib.contextmanager
def translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Gloo is the library that carries the data between CPUs.
        if "Gloo" not in str(error) or jax.process_count() == 1:
            raise
        raise RunError(
            "another process of this run has stopped; its own output may say why. "
            "`dbcem resume` continues from the last checkpoint, with any number of processes."
        ) from error


def _broadcast_array(array: np.ndarray) -> np.ndarray:
    """JAX's own `broadcast_one_to_all` needs as many devices on every host."""
    by_host, select_first_fn = _make_broadcast_fn()
    return np.asarray(select_first_fn(jax.make_array_from_process_local_data(by_host, array[None])))


@functools.cache
def _make_broadcast_fn() -> tuple[NamedSharding, Any]:
    first_devices = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(first_devices), ("hosts",))
    select_first_fn = jax.jit(
        lambda rows: rows[0], out_shardings=NamedSharding(mesh, PartitionSpec())
    )
    return NamedSharding(mesh, PartitionSpec("hosts")), select_first_fn

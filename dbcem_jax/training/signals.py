"""Turns SIGINT, SIGTERM and SIGHUP into a request that the run saves and stops."""

import concurrent.futures
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

import jax

from dbcem_jax.jax_utils.host_callback import reraise_callback_errors

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_previous_handlers: dict[int, Any] = {}


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop, and can be resumed."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class SignalHandler:
    """The first signal is recorded in `received`. A second has its usual effect."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        # Only the main thread may set handlers, and a run inside a callback leaves them alone.
        is_main_thread = threading.current_thread() is threading.main_thread()
        self._sets_handlers = is_main_thread and not _previous_handlers

    def __enter__(self) -> Self:
        for number in _SIGNALS if self._sets_handlers else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                _previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._sets_handlers:
            _restore_handlers()
        self._executor.shutdown(wait=False)

    def run_interruptibly[T](self, work_fn: Callable[[], T], signal_fn: Callable[[], None]) -> T:
        """Runs `work_fn` on another thread, because Python handles no signal while XLA computes."""
        config: Any = jax.config
        precision, is_x64 = config.jax_default_matmul_precision, config.jax_enable_x64

        def run_with_caller_config() -> T:
            with jax.default_matmul_precision(precision), jax.enable_x64(is_x64):
                return work_fn()

        future = self._executor.submit(reraise_callback_errors()(run_with_caller_config))
        while not self.received and concurrent.futures.wait([future], timeout=0.1).not_done:
            pass
        if not future.done():
            signal_fn()
        return future.result()

    def _record_signal(self, number: int, _: FrameType | None) -> None:
        self.received = number
        _restore_handlers()


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


if hasattr(os, "register_at_fork"):  # A process that an environment forks must obey SIGTERM.
    os.register_at_fork(after_in_child=_restore_handlers)

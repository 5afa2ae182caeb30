"""Calls NumPy code from inside a compiled loop."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

_callback_errors: list[Exception] = []
_thread = threading.local()


@contextlib.contextmanager
def reraise_callback_errors() -> Iterator[None]:
    """Raises a callback's exception as itself. JAX would convert it to a line of text."""
    try:
        yield
    except Exception as error:
        # Another thread's callback may have failed at any time, so match by message.
        for original in reversed(_callback_errors):
            if type(original).__name__ in str(error):
                _callback_errors.clear()
                raise original from None
        raise


def call_host(
    callback_fn: Callable[..., None], results: Sequence[jax.ShapeDtypeStruct], *vectors: jax.Array
) -> Sequence[jax.Array]:
    """Runs `callback_fn(*results, *vectors)`, which writes the results in place.

    Every result and input is a vector. `callback_fn` gets each as a matrix, with a row for each
    member of the enclosing `vmap`s, so a whole batch costs one call.
    """
    widths = [result.shape[0] for result in results] + [len(vector) for vector in vectors]

    def fill_rows(*arrays: object) -> None:
        if not hasattr(_thread, "is_registered"):
            # Python builds and frees its state for an XLA thread at every call, up to a tenth
            # of a step of 8 environments. A reference that is never released keeps it.
            ctypes.pythonapi.PyGILState_Ensure()
            _thread.is_registered = True
        try:
            callback_fn(
                *[np.asarray(a).reshape(-1, n) for a, n in zip(arrays, widths, strict=True)]
            )
        except Exception as error:
            _callback_errors[:] = [error]
            raise

    def allocate_and_fill(*inputs: np.ndarray) -> list[np.ndarray]:
        outputs = [np.empty(inputs[0].shape[:-1] + r.shape, r.dtype) for r in results]
        fill_rows(*outputs, *map(np.ascontiguousarray, inputs))
        return outputs

    def call_with_copies(*vectors: jax.Array) -> Sequence[jax.Array]:
        return jax.pure_callback(
            allocate_and_fill, list(results), *vectors, vmap_method="broadcast_all"
        )

    # Twenty times cheaper, but off the CPU its buffers are device memory.
    call_in_place = buffer_callback(
        lambda _, outputs, *inputs: fill_rows(*outputs, *inputs),
        list(results),
        vmap_method="broadcast_all",
    )
    return jax.lax.platform_dependent(*vectors, cpu=call_in_place, default=call_with_copies)

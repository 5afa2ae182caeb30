"""XLA options, and what the hardware supports."""

import sys
from pathlib import Path

import jax

COMPILER_OPTIONS: dict[str, bool | int] = {"xla_cpu_multi_thread_eigen": False}
"""For `jax.jit(algo.step, compiler_options=...)`. A GPU or TPU ignores it.

On a CPU, splitting one small matmul over the cores takes longer than the matmul.
"""


def has_fast_bfloat16() -> bool:
    """Whether the device multiplies bfloat16 in hardware. Elsewhere it is slower than float32."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    # NVIDIA has it from compute capability 8 on.
    return not getattr(device, "compute_capability", "").startswith(("5.", "6.", "7."))

"""The cores of this process. The command asks before it imports JAX."""

import os
import sys


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

"""The memory limits of this process. The command reads them before it imports JAX."""

import contextlib
import itertools
import sys
from pathlib import Path

import psutil

from dbcem_jax.errors import InputError
from dbcem_jax.jax_utils.cores import get_core_count

# Libraries, thread stacks and allocator arenas reserve this. Measured on one core and on two.
_BASE_ADDRESS_SPACE, _ADDRESS_SPACE_PER_CORE = 2.5e9, 0.15e9


def get_address_space_limit() -> int | None:
    """That of `ulimit -v`, in bytes."""
    if sys.platform != "linux":
        return None
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return limit if limit > 0 else None


def get_reserved_address_space() -> int:
    return int(_BASE_ADDRESS_SPACE + _ADDRESS_SPACE_PER_CORE * get_core_count())


def check_address_space() -> None:
    """XLA aborts the process when it cannot create a thread."""
    limit, required = get_address_space_limit(), get_reserved_address_space()
    if limit and limit < required:
        raise InputError(
            f"ulimit allows {limit / 1e9:,.1f} GB of address space, and JAX reserves about "
            f"{required / 1e9:,.1f} GB on this machine. Raise `ulimit -v`."
        )


def get_host_memory_limit(root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer under the limit of `ulimit`, a container or a cluster job."""
    limits = [psutil.virtual_memory().total]
    if address_space := get_address_space_limit():
        limits.append(
            max(
                address_space - get_reserved_address_space() + psutil.Process().memory_info().rss, 1
            )
        )
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_DATA)[0])
    for listing in root.glob("proc/self/cgroup"):
        for line in listing.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            # The file's name is that of cgroups version 2, or of version 1.
            for level, file in itertools.product(
                (group, *group.parents), ("memory.max", "memory.limit_in_bytes")
            ):
                with contextlib.suppress(OSError, ValueError):  # No such group, or no limit.
                    limits.append(
                        int((root / "sys/fs/cgroup" / controller / level / file).read_text())
                    )
    return min(limit for limit in limits if limit > 0)

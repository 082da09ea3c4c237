"""The memory budget that the tasks of one run share."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
lazy import resource

lazy from pydantic import ByteSize, TypeAdapter, ValidationError

from packtrain.errors import TaskError

_BUDGET_VARIABLE = "PACKTRAIN_MEMORY_BUDGET"
_DEFAULT_SHARE = 0.25
_WINDOWS_BUDGET_BYTES = 1 << 30


class MemoryBudget:
    """Counts the bytes that tasks have reserved. Any thread may call the methods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reserved_bytes = 0

    @cached_property
    def total_bytes(self) -> int:
        """The value of `PACKTRAIN_MEMORY_BUDGET`, or else a share of the process's memory limit."""
        text = os.environ.get(_BUDGET_VARIABLE)
        if text:
            try:
                return int(TypeAdapter(ByteSize).validate_python(text))
            except ValidationError:
                raise TaskError(
                    f"{_BUDGET_VARIABLE} must be a size, such as 512MB or 4GiB, not '{text}'"
                ) from None
        if sys.platform == "win32":
            return _WINDOWS_BUDGET_BYTES
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *read_cgroup_limits()]
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(kind)
            if soft_limit != resource.RLIM_INFINITY:
                limits.append(soft_limit)
        return int(min(limits) * _DEFAULT_SHARE)

    def reserve(self, byte_count: int) -> int:
        """Reserve up to `byte_count` bytes, and return how many were granted.

        One request gets at most half of the remainder, so that later requests get a share too.
        """
        with self._lock:
            granted_bytes = min(byte_count, (self.total_bytes - self._reserved_bytes) // 2)
            self._reserved_bytes += granted_bytes
        return granted_bytes

    def release(self, byte_count: int) -> None:
        """Return `byte_count` granted bytes to the budget."""
        with self._lock:
            self._reserved_bytes -= byte_count


def read_cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's cgroups and their ancestors, under `root`."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # only Linux has cgroups
        return
    for membership in memberships:
        _, controllers, group_path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1 or 2
        group = Path(group_path.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # a missing file or "max" means no limit
                yield int(
                    (root / "sys/fs/cgroup" / controllers / directory / file_name).read_text()
                )

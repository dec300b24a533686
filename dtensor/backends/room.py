"""Refuses work that cannot fit in this machine's memory, before anything is allocated.

Each figure is a lower bound, so work that passes may still run out.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from dtensor.ir.ops import Block
from dtensor.passes.expansion.accounting import written_bytes
from dtensor.report.text import amount
from layouts import DTensorError

if TYPE_CHECKING:
    from dtensor.program import Program

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def machine_bytes() -> float:
    """The physical memory, or a container's share of it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_room(needed: float, what: str, place: str = "") -> None:
    if needed > machine_bytes():
        raise DTensorError(
            f"{what} would take at least {amount(needed)} of memory, and this machine has {amount(machine_bytes())}",
            "Run a smaller model; planning, why, report and emit need no data.",
            place,
        )


def require_room_for_results(block: Block) -> None:
    """For a process that will hold the whole of each op's results, in one piece or in shards."""
    for sig, op in {op.sig: op for op in block.ops}.items():
        if (needed := written_bytes(sig)) > machine_bytes():
            require_room(needed, "its result", op.place)


def require_room_for_devices(program: Program) -> None:
    """For a machine that will hold every device of `program`."""
    require_room_for_results(program.graph.body)
    require_room(program.cost.peak_bytes, "each device")

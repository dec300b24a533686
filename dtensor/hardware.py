"""Hardware profiles, and the step time that they estimate."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from dtensor.frontends.stored.documents import reading, validated
from dtensor.passes.expansion.accounting import executed, written_bytes
from dtensor.passes.planning.costs import CostModel
from layouts import DTensorError, Mesh
from layouts.errors import did_you_mean

if TYPE_CHECKING:
    from dtensor.program import Program


class Link(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """`bandwidth` is the bytes a second that one device can send; `latency` the seconds each collective adds."""

    bandwidth: PositiveFloat
    latency: NonNegativeFloat = 5e-6


class Hardware(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """One device and its links.

    A mesh axis uses its entry in `axes`; or else `network` if it spans nodes of `node_devices`; or else `link`.
    """

    version: Literal[1] = 1
    name: str = "custom"
    flop_rate: PositiveFloat
    memory: PositiveInt
    memory_bandwidth: PositiveFloat
    link: Link
    network: Link | None = None
    node_devices: PositiveInt = 8
    axes: dict[str, Link] = {}

    def cost_model(self, mesh: Mesh) -> CostModel:
        """Costs in seconds."""
        links = {
            axis.name: self.network if self.network and axis.stride * axis.size > self.node_devices else self.link
            for axis in mesh.axes
        }
        return CostModel(
            per_byte=1 / self.link.bandwidth,
            per_collective=self.link.latency,
            per_flop=1 / self.flop_rate,
            must_divide=False,
            per_local_byte=1 / self.memory_bandwidth,
            axes={name: (1 / link.bandwidth, link.latency) for name, link in (links | self.axes).items()},
        )

    def step_seconds(self, program: Program) -> float:
        """An estimate: FLOPs, memory writes and collectives at their peak rates, with no overlap."""
        model = self.cost_model(program.mesh)
        written = sum(written_bytes(op.sig) * times for op, times in executed(program.body))
        sent = sum(
            c.count * model.of_traffic(((c.op.attrs["axes"], c.wire_bytes / c.count),)) for c in program.collectives
        )
        return program.cost.flops * model.per_flop + written * model.per_local_byte + sent

    def rank(self, program: Program, limit: int | None) -> tuple[int, float]:
        """Sorts the programs that fit in `limit` first, by their time, and then the others by their memory."""
        return 0 if limit is None else max(program.cost.peak_bytes, limit), self.step_seconds(program)


# Rates are the vendors' published dense 16-bit peaks, and links count one direction. Latencies are assumed.
PRESETS = {
    profile.name: profile
    for profile in (
        Hardware(
            name="h100",
            flop_rate=989e12,
            memory=80 * 2**30,
            memory_bandwidth=3.35e12,
            link=Link(bandwidth=450e9),
            network=Link(bandwidth=50e9, latency=1e-5),
        ),
        Hardware(
            name="a100",
            flop_rate=312e12,
            memory=80 * 2**30,
            memory_bandwidth=2.039e12,
            link=Link(bandwidth=300e9),
            network=Link(bandwidth=25e9, latency=1e-5),
        ),
        Hardware(
            name="tpu-v5e", flop_rate=197e12, memory=16 * 2**30, memory_bandwidth=819e9, link=Link(bandwidth=200e9)
        ),
        Hardware(
            name="tpu-v5p", flop_rate=459e12, memory=95 * 2**30, memory_bandwidth=2765e9, link=Link(bandwidth=600e9)
        ),
    )
}
DEFAULT = PRESETS["h100"]


def as_hardware(profile: Hardware | str | Path | None) -> Hardware:
    """A profile, a preset's name, or a JSON or TOML file."""
    if profile is None or isinstance(profile, Hardware):
        return profile or DEFAULT
    path = Path(profile)
    if path.suffix not in (".json", ".toml"):
        if str(profile).lower() not in PRESETS:
            raise DTensorError(f"there is no hardware preset {str(profile)!r}", did_you_mean(str(profile), PRESETS))
        return PRESETS[str(profile).lower()]
    with reading(path) as data:
        return validated(Hardware, data, "a hardware profile", "Correct the file, or name a preset.")

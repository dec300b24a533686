"""The planner's one additive cost: wire bytes, FLOPs and a charge per collective."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from expanders.core.template import Traffic
from expanders.relayout import relayout_traffic
from layouts import Layout, TensorType


@dataclasses.dataclass(eq=False)
class CostModel:
    """The defaults count in wire bytes, among the plans that divide every contraction as far as it goes."""

    per_byte: float = 1.0
    per_collective: float = 0.25
    per_flop: float = 0.0
    must_divide: bool = True
    per_local_byte: float = 1e-6  # of a result; makes the finer layout win when nothing else tells two apart
    axes: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)  # per byte, per collective
    _moves: dict[object, float] = dataclasses.field(default_factory=dict, repr=False)

    def of_traffic(self, traffic: Traffic) -> float:
        total, plain = 0.0, (self.per_byte, self.per_collective)
        for axes, nbytes in traffic:
            per_byte, charge = max([self.axes.get(a.name, plain) for a in axes]) if self.axes and axes else plain
            total += nbytes * per_byte + charge
        return total

    def of_move(self, whole: TensorType, source: Layout, target: Layout) -> float:
        if source is target:
            return 0.0
        key = (whole, source, target)
        cost = self._moves.get(key)
        if cost is None:
            cost = self.of_traffic(relayout_traffic(whole, source, target))
            if cost and not self.must_divide:  # what arrives is also written
                cost += target.local_type(whole).nbytes * self.per_local_byte
            if target.partial and target.partial != source.partial:
                cost += self.per_collective / 8  # free on the wire, but never worth doing for nothing
            self._moves[key] = cost
        return cost

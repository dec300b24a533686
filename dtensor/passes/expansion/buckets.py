"""Sends small independent all-reduces as one, which saves latency and no bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from dtensor.ir.ops import Op, Value, inputs_of, new_op, results_of
from expanders.core.emitter import Emitter
from expanders.core.signature import Signature

MAX_MEMBER_BYTES = 1 << 14
MAX_BUCKET_BYTES = 1 << 20


class _Bucket(Emitter[Value]):
    """All-reduces that wait until something needs one of them."""

    def __init__(self, key: object, emitted: list[Op]) -> None:
        self.key, self.emitted, self.nbytes = key, emitted, 0
        self.members: list[Op] = []
        self.followers: list[Op] = []  # small ops on the members' results

    def add(self, sig: Signature, operands: Sequence[Value]) -> Sequence[Value]:
        first = self.members[0]
        self.emitted.append(new_op(sig, operands, first.id, first.location, first.cluster, (), first.origin))
        return self.emitted[-1].results

    def send(self) -> None:
        if len(self.members) == 1:
            self.emitted += self.members
        else:
            parts = [self.reshape(op.operands[0], [op.operands[0].type.size]) for op in self.members]
            total = self.op("all_reduce", self.concatenate(parts, 0), **self.members[0].attrs)
            for op, end in zip(self.members, itertools.accumulate(x.type.size for x in parts), strict=True):
                (result,) = op.results
                self.reshape(self.slice_dim(total, 0, end - result.type.size, end), result.shape)
                # The last op takes over the member's result, so that its users need no change.
                last = result.op = self.emitted[-1]
                last.results, last.id, last.location, last.origin = op.results, op.id, op.location, op.origin
        self.emitted += self.followers


def bucket_all_reduces(ops: Iterable[Op]) -> list[Op]:
    emitted: list[Op] = []
    filling: dict[object, _Bucket] = {}
    waiting: dict[Value, _Bucket] = {}

    def send(bucket: _Bucket) -> None:
        del filling[bucket.key]
        for x in itertools.chain.from_iterable(map(results_of, bucket.members + bucket.followers)):
            del waiting[x]
        bucket.send()

    is_free = waiting.keys().isdisjoint
    for op in ops:
        sig = op.sig
        if waiting and (op.regions or not is_free(op.operands)):
            needed = {waiting[x]: None for x in inputs_of(op) if x in waiting}
            if len(needed) == 1 and not op.regions and _can_wait(sig):
                (bucket,) = needed
                bucket.followers.append(op)
                for x in op.results:
                    waiting[x] = bucket
                continue
            for bucket in needed:
                send(bucket)
        if sig.kind == "all_reduce" and 0 < sig.results[0].nbytes <= MAX_MEMBER_BYTES:
            key = (sig.attrs["axes"], sig.attrs["reduction"], sig.results[0].dtype, op.cluster)
            if key in filling and filling[key].nbytes + sig.results[0].nbytes > MAX_BUCKET_BYTES:
                send(filling[key])
            bucket = waiting[op.results[0]] = filling.get(key) or filling.setdefault(key, _Bucket(key, emitted))
            bucket.members.append(op)
            bucket.nbytes += sig.results[0].nbytes
        else:
            emitted.append(op)
    for bucket in list(filling.values()):
        send(bucket)
    return emitted


def _can_wait(sig: Signature) -> bool:
    """Whether the op is small and local enough to be put off along with a bucket."""
    can_wait: bool | None = sig.memo.get(_Bucket)
    if can_wait is None:
        can_wait = not sig.expander.has_effects and "axes" not in sig.attrs and sig.kind != "after"
        for tensor in sig.operands + sig.results:
            can_wait &= tensor.nbytes <= MAX_MEMBER_BYTES
        sig.memo[_Bucket] = can_wait
    return can_wait

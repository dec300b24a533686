"""Bytes on the wire beside XLA's: python benchmarks/wire_bytes.py [main|second|third] [GLOB]...

XLA runs each of our programs, checks every shard against one device, and prices both plans the same way.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from harness import HERE, cases, dtensor, judge

TARGET_MEAN, TARGET_WORST, FLOP_SLACK = 1.7, 0.98, 1.05


def figures(module):
    """The judge's figures for XLA's plan and for ours. A compressed case is too large to run."""
    with tempfile.TemporaryDirectory() as scratch:
        emitted = Path(scratch) / "emitted.mlir"
        dtensor("emit", module, "--to", "stablehlo", "-o", emitted)
        if module.suffix == ".gz":
            return [judge("stats", path, "--no-codegen") for path in (module, emitted)]
        both = judge("compare", module, emitted)
        return both["original"], both["partitioned"]


def main(which="main", *patterns):
    gpu_bytes = json.loads((HERE / "corpus" / "xla_gpu_bytes.json").read_text())
    ratios, short = [], []
    print("| Case | XLA bytes | dtensor bytes | Ratio | FLOPs over XLA's |\n|---|--:|--:|--:|--:|")
    for name, module in cases(which, patterns).items():
        xla, ours = figures(module)
        best = min(xla["wire_bytes"], gpu_bytes.get(name, xla["wire_bytes"]))
        ratios.append(max(best, 1) / max(ours["wire_bytes"], 1))
        flops = f"{ours['flops'] / xla['flops']:.2f}" if xla["flops"] else ""
        print(f"| `{name}` | {best:,} | {ours['wire_bytes']:,} | {ratios[-1]:.2f} | {flops} |", flush=True)
        if ratios[-1] < TARGET_WORST or ours["flops"] > FLOP_SLACK * xla["flops"]:
            short.append(name)
    mean = geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.2f} (target {TARGET_MEAN}); worse than XLA: {', '.join(short) or 'none'}")
    return bool(short) or mean < TARGET_MEAN


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

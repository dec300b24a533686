"""Planning time beside XLA's, and how it grows: python benchmarks/planning.py [GLOB]...

Both sides go from StableHLO text to a per-device program, best of three. XLA's runs follow a warm-up;
each of ours is a new process with empty caches.
"""

import json
import resource
import sys
import time

from harness import cases, dtensor, judge, run

TARGET = 4
DEFAULT_CASES = ("gpt_train_fsdp_tp", "llama_train_fsdp_tp", "llama_*dev")


def our_seconds(module):
    return min(sum(dtensor("plan", module, "--json")["seconds"].values()) for _ in range(3))


def beside_xla(patterns):
    ratios = []
    print("| Case | XLA | dtensor | Ratio |\n|---|--:|--:|--:|")
    for name, module in cases("main", patterns).items():
        xla, ours = judge("time", module, "--no-codegen")["text_to_partitioned_cpu_s"], our_seconds(module)
        ratios.append(xla / ours)
        print(f"| `{name}` | {xla:.3f} s | {ours:.3f} s | {ratios[-1]:.1f} |", flush=True)
    print(f"\nAt worst {min(ratios):.1f} times as fast (target {TARGET})")
    return min(ratios) >= TARGET


def device_scaling():
    few, many = map(our_seconds, cases("scaling").values())
    print(f"16,384 devices take {many / few:.2f} times as long as 8 (target 1.2)")
    return many <= 1.2 * few


def plan_layers(count):
    """Child process: the seconds and memory that planning a residual MLP of `count` layers takes."""
    import numpy as np

    import dtensor as dt

    def model(x, up, down):
        for w1, w2 in zip(up, down, strict=True):
            x = x + np.tanh(x @ w1) @ w2
        return x

    mesh = dt.Mesh({"data": 2, "model": 4})
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shapes = dt.TensorType((64, 128)), [dt.TensorType((128, 512))] * count, [dt.TensorType((512, 128))] * count
    graph = dt.trace(model, *shapes).annotate("x", dt.Layout(["data", None], mesh))
    graph.annotate("up.*", dt.Layout(["data", "model"], mesh))
    start = time.perf_counter()
    dt.partition(graph)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before}))


def op_scaling():
    small, large = ([run(__file__, "--layers", count) for _ in range(3)] for count in (5_000, 50_000))
    slower, larger = (min(x[key] for x in large) / min(x[key] for x in small) for key in ("seconds", "memory"))
    print(f"Ten times the ops take {slower:.1f} times the time and {larger:.1f} times the memory (target 12)")
    return max(slower, larger) <= 12


if __name__ == "__main__":
    if sys.argv[1:2] == ["--layers"]:
        plan_layers(int(sys.argv[2]))
    elif sys.argv[1:]:
        sys.exit(not beside_xla(sys.argv[1:]))
    else:
        sys.exit(not all([beside_xla(DEFAULT_CASES), device_scaling(), op_scaling()]))

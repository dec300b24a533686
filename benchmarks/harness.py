"""Generates the benchmark programs, and calls the judge and the dtensor command on them."""

import fnmatch
import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
GENERATED = HERE / "generated"


def run(*words):
    """The JSON that a Python command prints, if any."""
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, words))} failed: {(done.stdout + done.stderr)[-600:]}")
    return json.loads(done.stdout) if done.stdout.startswith("{") else None


def judge(*words):
    return run(HERE / "xla_judge.py", *words)


def dtensor(*words):
    return run("-m", "dtensor", *words)


def cases(which, patterns=()):
    """The modules of the set "main", "second", "third" or "scaling", by name."""
    folder = GENERATED / which
    sources = max(path.stat().st_mtime for path in (HERE / "corpus").glob("*.py"))
    stamp = folder / "complete"
    if not stamp.exists() or stamp.stat().st_mtime < sources:
        run(HERE / "corpus" / "generate.py", which, folder)
        stamp.touch()
    modules = {path.name.partition(".")[0]: path for path in sorted(folder.glob("*.mlir*"))}
    return {name: path for name, path in modules.items() if any(fnmatch.fnmatch(name, p) for p in patterns or "*")}

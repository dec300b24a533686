"""Write a benchmark set as StableHLO: python generate.py main|second|third|scaling FOLDER [CASE]..."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    which, folder, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    importlib.import_module(f"{which}_set").corpus.write(Path(folder), names)

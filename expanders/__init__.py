"""Everything about each op, one module or folder per family. Knows no graph."""

import importlib
import pkgutil

# Each family registers its ops on import, so a new one needs no list to be kept.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

"""Other libraries' transforms, lowered to ops. Each module here serves one library, and is found without being listed.

A module adds classes to `LOWERINGS`, `SEQUENCES` or `ADAPTERS`, by name unless tvprep depends on the library.
"""

import importlib
import pkgutil

from preprocessors.frontends.registry import adapted, is_bare_function, is_patched, lower

__all__ = ["adapted", "is_bare_function", "is_patched", "lower"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

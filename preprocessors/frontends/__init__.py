"""Other libraries' transforms, lowered to ops. Each module here serves one library, and is found without being listed.

A module adds classes to `LOWERINGS` and `SEQUENCES`. It names them as text unless tvprep depends on the library.
"""

import importlib
import pkgutil

from preprocessors.frontends.registry import is_bare_function, is_patched, lower

__all__ = ["is_bare_function", "is_patched", "lower"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

"""What each transform means. A module here defines its ops and registers the classes that lower to them."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

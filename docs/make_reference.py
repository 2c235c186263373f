"""Write docs/reference.md from the docstrings of the public names: python docs/make_reference.py

The page has each docstring up to its "Notes:", with the defaults of the signature.
"""

import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

import preprocessors
from preprocessors.storage.options import PackOptions

PAGE = Path(__file__).with_name("reference.md")
OPENING = """\
# Reference

Names come from `preprocessors`, except `tensor_extension`. `help(name)` has further notes. This page is made from the
docstrings by `python docs/make_reference.py`.
"""
SECTIONS = {
    "Ray": "TorchVisionPreprocessor TorchVisionPreprocessor.inverse TorchVisionPreprocessor.skipped read_image_folder "
    "read_packed predict TorchTrainer TorchTrainer.preprocessors_in",
    "Loading": "Loader Loader.set_epoch Loader.state_dict Loader.load_state_dict Loader.stats Loader.dataset "
    "Loader.classes Loader.skipped Loader.inverse mix Folder pack storage.describe storage.verify",
    "Transforming": "Pipeline Pipeline.__call__ Pipeline.inverse Pipeline.explain compile Augment Encode FitNormalize "
    "BadRowError",
    "Targets": "Boxes Mask KeyPoints ExtraImage",
    "Extending": "operation rule AppliedStep",
    "Arrow columns": "tensor_extension.to_arrow tensor_extension.to_numpy tensor_extension.to_torch "
    "tensor_extension.is_tensor_type tensor_extension.is_ragged_type",
}
NAMES = " ".join(SECTIONS.values()).split()


def find(name: str) -> Any:
    return pkgutil.resolve_name(name if name.startswith("tensor_extension.") else f"preprocessors.{name}")


def parameters(found: Any) -> dict[str, inspect.Parameter]:
    if isinstance(found, property) or found is preprocessors.BadRowError:
        return {}
    own = {name: each for name, each in inspect.signature(found).parameters.items() if name != "self"}
    if found is preprocessors.pack:
        del own["options"]
        stored = inspect.signature(PackOptions).parameters
        own |= {name: stored[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in PackOptions.keywords()}
    return own


def described(found: Any) -> tuple[str, list[tuple[list[str], str]]]:
    """The summary, and each group of options with its meaning."""
    summary, _, options = inspect.cleandoc(found.__doc__).partition("\nNotes:\n")[0].partition("\nArgs:\n")
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=    \S)", options) if entry]
    return summary.strip(), [(names.split(", "), meaning) for names, _, meaning in entries]


def with_default(parameter: inspect.Parameter) -> str:
    value = parameter.default
    if type(value) is int and value >= 1 << 20 and not value % (1 << 20):
        return f"{parameter.name}={value >> 20}*2**20" if value % (1 << 30) else f"{parameter.name}={value >> 30}*2**30"
    return f"{parameter.name}={value!r}" if isinstance(value, str | int | float | tuple) else parameter.name


def entry(name: str) -> str:
    found = find(name)
    own, (summary, options) = parameters(found), described(found)
    positional = ", ".join(each.name for each in own.values() if each.kind is each.POSITIONAL_OR_KEYWORD)
    call = f"{name}({positional})" if inspect.isroutine(found) or positional else name
    lines = [f"- {', '.join(f'`{with_default(own[each])}`' for each in names)}: {text}\n" for names, text in options]
    return f"**`{call}`** {summary}\n" + "\n" * bool(lines) + "".join(lines)


def text() -> str:
    parts = [OPENING]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *map(entry, names.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")

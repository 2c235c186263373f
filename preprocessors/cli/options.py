"""The options that say how a source is read, which every command with a source has."""

import ast
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import preprocessors
from preprocessors.cli import output
from preprocessors.cli.importing import is_import, load, load_source

Repeated = list[str] | None
_DECLARATIONS = "Boxes", "Mask", "KeyPoints", "ExtraImage"
_TARGET_HELP = (
    "NAME=DECLARATION, as in 'boxes=Boxes(\"XYWH\")', mask=Mask, depth=None or outline=module:Class; or a dict of "
    "those as module:name; or the NAME of one of the source's own. Repeat it."
)


def _option(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Reading the source")


def _data(
    source: str,
    columns: Annotated[Repeated, _option("--column", help="The column of images, if not 'image'.")] = None,
    targets: Annotated[Repeated, _option("--target", help=_TARGET_HELP)] = None,
    no_targets: Annotated[bool, _option("--no-targets", help="No column is tied to the image's pixels.")] = False,
    classes: Annotated[Repeated, _option("--class", help="Repeat it to number the classes in order.")] = None,
    pairs: Annotated[Repeated, _option("--pair", help="NAME=FOLDER of masks, captions or YOLO labels.")] = None,
    suffix: Annotated[Repeated, _option(help="NAME=TEXT: what that --pair's file names add, such as _mask.")] = None,
    optional: Annotated[Repeated, _option(help="A NAME of --pair, whose files may be missing.")] = None,
    path_header: Annotated[str | None, _option(help="A manifest's column of files, if not 'path'.")] = None,
    label_header: Annotated[str | None, _option(help="A manifest's column of labels, if not 'label'.")] = None,
    image_folder: Annotated[str | None, _option(help="Where the source's relative paths start from.")] = None,
    filesystem: Annotated[str | None, _option(help="One of pyarrow's or fsspec's, as module:name.")] = None,
    mode: Annotated[str | None, _option(help="What files are decoded to: RGB, L or RGBA.")] = None,
    layout: Annotated[str | None, _option(help="HWC or CHW, for arrays whose shape does not tell.")] = None,
    exif: Annotated[bool | None, _option(help="Whether targets were drawn after EXIF rotation.")] = None,
    max_pixels: Annotated[int | None, _option(help="A larger file is a bad row.")] = None,
    skip_bad: Annotated[bool, _option("--skip-bad", help="Leave out rows that cannot be read.")] = False,
) -> Any:
    from preprocessors.cli.data import Data

    if targets and no_targets:
        raise ValueError("--target and --no-targets contradict each other. Pass only one.")
    options = {
        "columns": columns,
        "targets": {} if no_targets else _targets(targets or []),
        "classes": classes,
        "path_header": path_header,
        "label_header": label_header,
        "image_folder": image_folder,
        "mode": mode,
        "layout": layout,
        "exif": exif,
        "max_pixels": max_pixels,
        "on_error": "skip" if skip_bad else None,
    }
    return Data(
        _paired(load_source(source), pairs or [], suffix or [], optional or []),
        {name: value for name, value in options.items() if value is not None},
        filesystem and load(filesystem),
    )


def reading_a_source(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `_data`. Its `source` is then a `Data`, or None if the user named none."""
    shared = dict(list(inspect.signature(_data).parameters.items())[1:])

    @functools.wraps(command)
    def run(source: str | None, **given: Any) -> None:
        reading = {name: given.pop(name) for name in shared}
        if source is None and any(value is not shared[name].default for name, value in reading.items()):
            raise ValueError("Options for reading a source were given without one. Name it, or leave them out.")
        with output.blaming_the_user():
            data = None if source is None else _data(source, **reading)
        command(source=data, **given)

    parameters = [*inspect.signature(command).parameters.values(), *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _paired(source: Any, pairs: list[str], suffixes: list[str], optional: list[str]) -> Any:
    """The source, or a dict of folders."""
    folders, endings = _by_name(pairs), _by_name(suffixes)
    if not all(folders.values()) or len(folders) < len(pairs) or "image" in folders:
        raise ValueError("--pair takes NAME=FOLDER, such as mask=masks, with a name of its own for each.")
    if not all(endings.values()):
        raise ValueError("--suffix takes NAME=TEXT, such as mask=_mask.")
    for flag, names in ("--optional", optional), ("--suffix", endings):
        if unknown := [name for name in names if name not in folders]:
            raise ValueError(f"{flag} {unknown[0]} names no --pair. Add --pair {unknown[0]}=FOLDER.")
    named = {
        name: preprocessors.Folder(path, suffix=endings.get(name, ""), optional=name in optional)
        for name, path in folders.items()
    }
    return {"image": source, **named} if named else source


def _by_name(values: list[str]) -> dict[str, str]:
    return {name: text for name, _, text in (value.partition("=") for value in values)}


def _targets(values: list[str]) -> Any:
    """As `targets=` takes them: names, or a dict of declarations."""
    names = [value for value in values if "=" not in value and not is_import(value)]
    if len(names) == len(values):
        return names or None
    if names:
        raise ValueError(f"Declare --target {names[0]} as the others are, in the form NAME=DECLARATION.")
    return functools.reduce(operator.or_, map(_declared, values))


def _declared(value: str) -> dict[str, Any]:
    name, equals, text = value.partition("=")
    if equals:
        return {name: load(text) if is_import(text) else _declaration(text)}
    if not isinstance(found := load(value), dict):
        raise ValueError(f"{value} is no dict of declarations. For one column, pass --target NAME={value}.")
    return found


def _declaration(text: str) -> Any:
    """A call as in Python, whose arguments are literals."""
    if text == "None":
        return None
    try:
        call = ast.parse(text if text.endswith(")") else f"{text}()", mode="eval").body
        if not (isinstance(call, ast.Call) and (kind := ast.unparse(call.func)) in _DECLARATIONS):
            raise SyntaxError
        arguments = list(map(ast.literal_eval, call.args))
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        raise ValueError(f"{text} is no declaration. --target takes {_TARGET_HELP}") from None
    return getattr(preprocessors, kind)(*arguments, **keywords)

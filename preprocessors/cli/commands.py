"""The commands and their options. Each imports what it needs, so that `--help` waits for neither torch nor Ray."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from preprocessors.cli import output
from preprocessors.cli.importing import load_transform

app = typer.Typer(
    name="tvprep",
    help="Run torchvision transforms as fused kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

# Text, as a Path would drop one of the slashes in a URI.
Packed = Annotated[str, Argument(help="The packed dataset: a folder or a URI.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Classes = Annotated[list[str] | None, Option("--class", help="Repeat it to number the classes in order.")]
PathHeader = Annotated[str | None, Option(help="A manifest's column of files, if not 'path'.")]
LabelHeader = Annotated[str | None, Option(help="A manifest's column of labels, if not 'label'.")]
ImageFolder = Annotated[str | None, Option(help="Where a manifest's or COCO file's paths start from.")]
Pairs = Annotated[
    list[str] | None, Option("--pair", help="NAME=FOLDER: masks, captions or YOLO labels, named as the images are.")
]
MayLack = Annotated[list[str] | None, Option(help="A NAME of --pair, whose files may be missing.")]
Transform = Annotated[str, Argument(help="As module:attribute or file.py:attribute, such as recipes:train.")]
Dataset = Annotated[str, Argument(help="A pack, a folder, tar or Parquet files, or a CSV, COCO or .beton file.")]
Device = Annotated[str, Option(help="'cpu', or a CUDA device.")]
_CLASSES_SHOWN = 10


@app.command()
def demo(
    folder: Annotated[str | None, Argument(help="Photos, loose or in class folders. By default, drawn ones.")] = None,
    sheet: Annotated[Path, Option(dir_okay=False, help="Where the contact sheet goes.")] = Path("tvprep-demo.png"),
    rows: Annotated[int, Option(min=1, help="Images in each timed pass; fewer if they are large.")] = 2000,
    as_json: AsJson = False,
) -> None:
    """Augment photos on a local Ray, beside Ray's own preprocessor, and save a contact sheet."""
    from preprocessors.cli.demo import run

    run(folder, sheet, rows, as_json)


@app.command()
def explain(
    transform: Transform,
    sample: Annotated[str | None, Option(help="A .npy array like your images, if they are not files.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Say which steps are fused, which run as written, why and for how long, and which targets each handles."""
    import numpy as np

    from preprocessors.pipeline import Pipeline

    with output.blaming_the_transform():
        plan = Pipeline(load_transform(transform), device=_usable(device)).explain(sample and np.load(sample))
    output.report({"plan": plan.splitlines()}, as_json, lambda facts: output.say(*facts["plan"]))


@app.command()
def preview(
    transform: Transform,
    source: Dataset,
    sheet: Annotated[Path, Option(dir_okay=False, help="Where the contact sheet goes.")] = Path("tvprep-preview.png"),
    rows: Annotated[int, Option(min=1, max=100, help="Images to show.")] = 6,
    draws: Annotated[int, Option(min=1, max=30, help="Results to show for each image.")] = 5,
    seed: Annotated[int, Option(help="Chooses the images and the draws.")] = 0,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
    pairs: Pairs = None,
    optional: MayLack = None,
    as_json: AsJson = False,
) -> None:
    """Save a contact sheet: each image beside several results of the transform, with its targets drawn."""
    from preprocessors.cli.preview import run

    reading = _reading(classes, path_header, label_header, image_folder)
    with output.blaming_the_transform():
        facts = run(load_transform(transform), _paired(source, pairs, optional), reading, sheet, rows, draws, seed)
    line = f"Contact sheet: {sheet}. It shows the rows {', '.join(map(str, facts['rows']))}, each at the left."
    output.report(facts, as_json, lambda _: output.say(line))


@app.command()
def bench(
    transform: Transform,
    source: Dataset,
    batch_size: Annotated[int, Option(min=1, help="For both loaders.")] = 64,
    rows: Annotated[int | None, Option(min=1, help="Images in a pass. By default, 8 batches for each core.")] = None,
    threads: Annotated[int | None, Option(min=1, help="And DataLoader workers. By default, one for each core.")] = None,
    seconds: Annotated[float, Option(min=0, help="The least time that each loader runs in each round.")] = 1.5,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
    pairs: Pairs = None,
    optional: MayLack = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Time the transform on your data beside a DataLoader, compare the pixels, and say where the time goes."""
    from preprocessors.cli import bench

    reading = _reading(classes, path_header, label_header, image_folder)
    with output.blaming_the_transform():
        facts = bench.run(
            load_transform(transform),
            _paired(source, pairs, optional),
            reading,
            batch_size,
            rows,
            threads,
            seconds,
            _usable(device),
        )
    output.report(facts, as_json, bench.show)


@app.command("compile")
def compile_kernels(
    transforms: Annotated[list[str], Argument(help="Each as module:attribute or file.py:attribute.")],
    source: Annotated[str | None, Option(help="A sample of your data, if it has targets or deep images.")] = None,
    portable: Annotated[bool, Option(help="Also for other processors of this architecture.")] = True,
    as_json: AsJson = False,
) -> None:
    """Fill the kernel cache, as for a container image, so that a new node compiles nothing for these transforms."""
    from preprocessors.cli.compiling import run

    with output.blaming_the_transform():
        facts = run(list(map(load_transform, transforms)), source, portable)
    processors = ", ".join(["this processor", *facts["processors"]])
    lines = [f"{facts['kernels']} kernels are in {facts['folder']}, for: {processors}."]
    if not os.environ.get("TVPREP_CACHE_DIR"):
        lines.append("Only this user will find them. For an image, set TVPREP_CACHE_DIR when it is built and run.")
    output.report(facts, as_json, lambda _: output.say(*lines))


@app.command()
def pack(
    source: Annotated[str, Argument(help="A folder of images, tar or Parquet files, or a CSV, COCO or .beton file.")],
    path: Annotated[str, Argument(help="A new or empty folder, or the URI of one.")],
    max_side: Annotated[int | None, Option(min=1, help="Shrink images whose longer side is above this.")] = None,
    quality: Annotated[int | None, Option(min=1, max=100, help="Re-encode as JPEG of this quality.")] = None,
    raw: Annotated[bool, Option("--raw", help="Store pixels instead of files.")] = False,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
    pairs: Pairs = None,
    optional: MayLack = None,
    targets: Annotated[
        list[str] | None,
        Option("--target", help="From COCO: boxes, masks, keypoints or a semantic mask. Repeat it. By default, all."),
    ] = None,
    no_targets: Annotated[bool, Option("--no-targets", help="No column is tied to the image's pixels.")] = False,
    exif: Annotated[
        bool | None, Option(help="Whether annotations were drawn on pictures as their EXIF tag turns them.")
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out files that cannot be read.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a dataset at the path.")] = False,
    threads: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pack a dataset. By default its images' bytes are kept. Repeat the command to resume it."""
    from preprocessors import packing

    if targets and no_targets:
        raise ValueError("--target and --no-targets contradict each other. Pass only one.")
    facts = packing.pack(
        _paired(source, pairs, optional),
        path,
        targets={} if no_targets else targets,
        exif=exif,
        max_side=max_side,
        quality=quality,
        raw=raw,
        classes=classes,
        path_header=path_header,
        label_header=label_header,
        image_folder=image_folder,
        on_error="skip" if skip_bad else "raise",
        overwrite=overwrite,
        threads=threads,
        progress=output.is_watched(),
    )
    output.report(facts, as_json, _show)


@app.command()
def info(path: Packed, as_json: AsJson = False) -> None:
    """Say what a packed dataset holds."""
    from preprocessors import storage

    output.report(storage.describe(path), as_json, _show)


@app.command()
def verify(path: Packed, as_json: AsJson = False) -> None:
    """Check every row of a packed dataset. The exit status is 1 if any is damaged."""
    from preprocessors import storage

    problems, rows = storage.verify(path, progress=output.is_watched()), storage.describe(path)["rows"]
    lines = problems or [f"All {rows:,} rows are intact."]
    output.report({"rows": rows, "problems": problems}, as_json, lambda _: output.say(*lines))
    raise typer.Exit(int(bool(problems)))


def _paired(source: str, pairs: list[str] | None, optional: list[str] | None) -> Any:
    """The source, or a dict of folders."""
    from preprocessors import Folder

    folders = {name: path for name, _, path in (pair.partition("=") for pair in pairs or ())}
    if not all(folders.values()) or len(folders) < len(pairs or ()) or "image" in folders:
        raise ValueError("--pair takes NAME=FOLDER, such as mask=masks, with a name of its own for each.")
    if unknown := [name for name in optional or () if name not in folders]:
        raise ValueError(f"--optional {unknown[0]} names no --pair. Add --pair {unknown[0]}=FOLDER.")
    named = {name: Folder(path, optional=name in (optional or ())) for name, path in folders.items()}
    return {"image": source, **named} if named else source


def _reading(*values: Any) -> dict[str, Any]:
    """As keywords for a Loader."""
    return dict(zip(("classes", "path_header", "label_header", "image_folder"), values, strict=True))


def _usable(device: str) -> str:
    from preprocessors.pipeline import Pipeline

    try:
        Pipeline(None, device=device)
    except RuntimeError as error:  # an unknown name, or no GPU
        raise ValueError(str(error)) from error
    return device


def _show(facts: dict[str, Any]) -> None:
    from rich.filesize import decimal

    classes = facts["classes"] or []
    names = ", ".join(classes[:_CLASSES_SHOWN]) + (", ..." if len(classes) > _CLASSES_SHOWN else "")
    packing = {name: value for name, value in facts["packing"].items() if value is not None}
    output.table(
        [
            ("path", facts["path"]),
            ("rows", f"{facts['rows']:,}"),
            ("size", decimal(facts["bytes"])),
            ("shards", f"{facts['shards']:,}"),
            ("columns", ", ".join(f"{name} ({column['role']})" for name, column in facts["columns"].items())),
            ("classes", f"{len(classes):,}: {names}" if classes else "none"),
            ("packing", ", ".join(f"{name}={value}" for name, value in packing.items())),
            ("version", str(facts["version"])),
            ("fingerprint", facts["fingerprint"]),
        ]
    )

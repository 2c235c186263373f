"""The commands and their options. Each imports what it needs, so that `--help` waits for neither torch nor Ray."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from preprocessors.cli import output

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
def pack(
    source: Annotated[str, Argument(help="A folder of images, a CSV manifest, a COCO JSON file or a .beton file.")],
    path: Annotated[str, Argument(help="A new or empty folder, or the URI of one.")],
    max_side: Annotated[int | None, Option(min=1, help="Shrink images whose longer side is above this.")] = None,
    quality: Annotated[int | None, Option(min=1, max=100, help="Re-encode as JPEG of this quality.")] = None,
    raw: Annotated[bool, Option("--raw", help="Store pixels instead of files.")] = False,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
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
        source,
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
    _show(facts, as_json)


@app.command()
def info(path: Packed, as_json: AsJson = False) -> None:
    """Say what a packed dataset holds."""
    from preprocessors import storage

    _show(storage.describe(path), as_json)


@app.command()
def verify(path: Packed, as_json: AsJson = False) -> None:
    """Check every row of a packed dataset. The exit status is 1 if any is damaged."""
    from preprocessors import storage

    problems, rows = storage.verify(path, progress=output.is_watched()), storage.describe(path)["rows"]
    if as_json:
        output.as_json({"rows": rows, "problems": problems})
    else:
        output.say(*problems or [f"All {rows:,} rows are intact."])
    raise typer.Exit(int(bool(problems)))


def _show(facts: dict[str, Any], as_json: bool) -> None:
    from rich.filesize import decimal

    if as_json:
        return output.as_json(facts)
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

"""The commands that take the user's own transform."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from preprocessors.cli import output
from preprocessors.cli.commands import AsJson, Classes, ImageFolder, LabelHeader, PathHeader, app
from preprocessors.cli.importing import load_transform

Transform = Annotated[str, Argument(help="As module:attribute or file.py:attribute, such as recipes:train.")]
Source = Annotated[str, Argument(help="A packed dataset, a folder of images, or a CSV, COCO or .beton file.")]
Device = Annotated[str, Option(help="'cpu', or a CUDA device.")]


@app.command()
def explain(
    transform: Transform,
    sample: Annotated[str | None, Option(help="A .npy array like your images, if they are not files.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Say which steps are fused, which run as written and why, and which targets each handles."""
    import numpy as np

    from preprocessors.pipeline import Pipeline

    with output.blaming_the_transform():
        plan = (
            Pipeline(load_transform(transform), device=_usable(device)).explain(sample and np.load(sample)).splitlines()
        )
    if as_json:
        output.as_json({"plan": plan})
    else:
        output.say(*plan)


@app.command()
def preview(
    transform: Transform,
    source: Source,
    sheet: Annotated[Path, Option(dir_okay=False, help="Where the contact sheet goes.")] = Path("tvprep-preview.png"),
    rows: Annotated[int, Option(min=1, max=100, help="Images to show.")] = 6,
    draws: Annotated[int, Option(min=1, max=30, help="Results to show for each image.")] = 5,
    seed: Annotated[int, Option(help="Chooses the images and the draws.")] = 0,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
    as_json: AsJson = False,
) -> None:
    """Save a contact sheet: each image beside several results of the transform, with its targets drawn."""
    from preprocessors.cli.preview import run

    reading = _reading(classes, path_header, label_header, image_folder)
    with output.blaming_the_transform():
        facts = run(load_transform(transform), source, reading, sheet, rows, draws, seed)
    if as_json:
        output.as_json(facts)
    else:
        output.say(f"Contact sheet: {sheet}. It shows the rows {', '.join(map(str, facts['rows']))}, each at the left.")


@app.command()
def bench(
    transform: Transform,
    source: Source,
    batch_size: Annotated[int, Option(min=1, help="For both loaders.")] = 64,
    rows: Annotated[int | None, Option(min=1, help="Images in a pass. By default, 8 batches for each core.")] = None,
    threads: Annotated[int | None, Option(min=1, help="And DataLoader workers. By default, one for each core.")] = None,
    seconds: Annotated[float, Option(min=0, help="The least time that each loader runs in each round.")] = 1.5,
    classes: Classes = None,
    path_header: PathHeader = None,
    label_header: LabelHeader = None,
    image_folder: ImageFolder = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Time the transform on your data beside a DataLoader, compare the pixels, and say where the time goes."""
    from preprocessors.cli import bench

    reading = _reading(classes, path_header, label_header, image_folder)
    with output.blaming_the_transform():
        facts = bench.run(
            load_transform(transform), source, reading, batch_size, rows, threads, seconds, _usable(device)
        )
    if as_json:
        output.as_json(facts)
    else:
        bench.show(facts)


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

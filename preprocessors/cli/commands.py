"""The commands and their options. Each imports what it needs, so that `--help` waits for neither torch nor Ray."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from preprocessors.cli import output
from preprocessors.cli.importing import load_transform
from preprocessors.cli.options import reading_a_source

app = typer.Typer(
    name="tvprep",
    help="Run torchvision transforms as fused kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Transform = Annotated[str, Argument(help="As module:attribute or file.py:attribute, such as recipes:train.")]
_SOURCES = "A path, a URI or a quoted pattern; or any other source, or a function that gives one, as module:name."
# Typer reads these as text, and `reading_a_source` makes a Data of that.
Source = Annotated[Any, Argument(help=_SOURCES, parser=str, metavar="SOURCE")]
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
@reading_a_source
def explain(
    transform: Transform,
    source: Annotated[Any, Argument(help=_SOURCES, parser=str, metavar="[SOURCE]")] = None,
    sample: Annotated[str | None, Option(help="A .npy array like your images, if they are not files.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Say which steps are fused, which run as written, why and for how long, and which targets each handles."""
    import numpy as np

    from preprocessors.pipeline import Pipeline

    with output.blaming_the_user():
        loaded, device = load_transform(transform), _usable(device)
        if source is None:
            plan = Pipeline(loaded, device=device).explain(sample and np.load(sample))
        elif sample is None:
            plan = source.loader(loaded, batch_size=1, device=device).explain()
        else:
            raise ValueError("--sample stands in for a source. Pass only one of them.")
    output.report({"plan": plan.splitlines()}, as_json, lambda facts: output.say(*facts["plan"]))


@app.command()
@reading_a_source
def preview(
    transform: Transform,
    source: Source,
    sheet: Annotated[Path, Option(dir_okay=False, help="Where the contact sheet goes.")] = Path("tvprep-preview.png"),
    rows: Annotated[int, Option(min=1, max=100, help="Images to show.")] = 6,
    draws: Annotated[int, Option(min=1, max=30, help="Results to show for each image.")] = 5,
    seed: Annotated[int, Option(help="Chooses the images and the draws.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Save a contact sheet: each image beside several results of the transform, with its targets drawn."""
    from preprocessors.cli.preview import run

    with output.blaming_the_user():
        facts = run(load_transform(transform), source, sheet, rows, draws, seed)
    line = f"Contact sheet: {sheet}. It shows the rows {', '.join(map(str, facts['rows']))}, each at the left."
    output.report(facts, as_json, lambda _: output.say(line))


@app.command()
@reading_a_source
def bench(
    transform: Transform,
    source: Source,
    batch_size: Annotated[int, Option(min=1, help="For both loaders.")] = 64,
    rows: Annotated[int | None, Option(min=1, help="Images in a pass. By default, 8 batches for each core.")] = None,
    threads: Annotated[int | None, Option(min=1, help="And DataLoader workers. By default, one for each core.")] = None,
    seconds: Annotated[float, Option(min=0, help="The least time that each loader runs in each round.")] = 1.5,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Time the transform on your data beside a DataLoader, compare the pixels, and say where the time goes.

    Both take the same random rows. The DataLoader has them in memory, while tvprep reads the source.
    """
    from preprocessors.cli import bench

    with output.blaming_the_user():
        facts = bench.run(load_transform(transform), source, batch_size, rows, threads, seconds, _usable(device))
    output.report(facts, as_json, bench.show)


@app.command("compile")
@reading_a_source
def compile_kernels(
    transforms: Annotated[list[str], Argument(help="Each as module:attribute or file.py:attribute.")],
    source: Annotated[
        Any, Option(help="A sample of your data, if it has targets or deep images.", parser=str, metavar="SOURCE")
    ] = None,
    portable: Annotated[bool, Option(help="Also for other processors of this architecture.")] = True,
    as_json: AsJson = False,
) -> None:
    """Fill the kernel cache, as for a container image, so that a new node compiles nothing for these transforms."""
    from preprocessors.cli.compiling import run

    with output.blaming_the_user():
        facts = run(list(map(load_transform, transforms)), source, portable)
    processors = ", ".join(["this processor", *facts["processors"]])
    lines = [f"{facts['kernels']} kernels are in {facts['folder']}, for: {processors}."]
    if not os.environ.get("TVPREP_CACHE_DIR"):
        lines.append("Only this user will find them. For an image, set TVPREP_CACHE_DIR when it is built and run.")
    output.report(facts, as_json, lambda _: output.say(*lines))


@app.command()
@reading_a_source
def pack(
    source: Source,
    path: Annotated[str, Argument(help="A new or empty folder, or the URI of one.")],
    max_side: Annotated[int | None, Option(min=1, help="Shrink images whose longer side is above this.")] = None,
    quality: Annotated[int | None, Option(min=1, max=100, help="Re-encode as JPEG of this quality.")] = None,
    raw: Annotated[bool, Option("--raw", help="Store pixels instead of files.")] = False,
    shard_bytes: Annotated[int | None, Option(min=1, help="The size of a shard. By default 128 MiB.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a dataset at the path.")] = False,
    threads: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pack a dataset. By default its images' bytes are kept. Repeat the command to resume it."""
    from preprocessors import packing

    writing: dict[str, Any] = {"max_side": max_side, "quality": quality, "raw": raw}
    writing |= {"shard_bytes": shard_bytes} if shard_bytes else {}
    with output.blaming_the_user():
        facts = packing.pack(
            source.source,
            path,
            overwrite=overwrite,
            threads=threads,
            progress=output.is_watched(),
            filesystem=source.filesystem,
            **source.options,
            **writing,
        )
    output.report(facts, as_json, _show)


@app.command()
@reading_a_source
def info(source: Source, as_json: AsJson = False) -> None:
    """Say what a source holds."""
    with output.blaming_the_user():
        facts = source.describe()
    output.report(facts, as_json, _show)


@app.command()
@reading_a_source
def verify(source: Source, as_json: AsJson = False) -> None:
    """Check every row: a pack's by its checksum, and others by decoding. The exit status is 1 if any is bad."""
    with output.blaming_the_user():
        rows, problems = source.verify()
    lines = problems or [f"All {rows:,} rows are intact."]
    output.report({"rows": rows, "problems": problems}, as_json, lambda _: output.say(*lines))
    raise typer.Exit(int(bool(problems)))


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
    packing = {name: value for name, value in facts.get("packing", {}).items() if value is not None}
    lines = {
        "path": facts.get("path"),
        "format": facts.get("format"),
        "rows": "not counted" if facts["rows"] is None else f"{facts['rows']:,}",
        "size": packing and decimal(facts["bytes"]),
        "shards": packing and f"{facts['shards']:,}",
        "columns": ", ".join(f"{name} ({column['role']})" for name, column in facts["columns"].items()),
        "targets": ", ".join(f"{name}={declared}" for name, declared in facts["targets"].items()),
        "classes": f"{len(classes):,}: {names}" if classes else "none",
        "packing": ", ".join(f"{name}={value}" for name, value in packing.items()),
        "version": facts.get("version"),
        "fingerprint": facts.get("fingerprint"),
    }
    output.table((name, str(value)) for name, value in lines.items() if value)

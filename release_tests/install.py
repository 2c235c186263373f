"""Install tvprep into fresh environments outside the checkout, and use it there.

python release_tests/install.py            # every part; it downloads torch twice, and needs 7 GB of disk
python release_tests/install.py lowest     # or name parts
python release_tests/install.py --thorough # more tests on the lowest versions than the quick tier

routes: the wheel, the sdist and a git URL each run `tvprep demo`, and mypy reads the wheel's types.
lowest: tests on exactly the lower bounds in pyproject.toml, first without Ray, then with the extras and the demo.

It checks the last commit, and not changes made since.
"""

import argparse
import functools
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ["coco", "gpu", "ray"]
SOURCE = {"preprocessors", "tensor_extension", "tvprep_command.py", "tvprep.egg-info"}
QUICK_WITHOUT_RAY = ["-m=quick"]
QUICK_WITH_EXTRAS = ["-m=quick", "tests/ray_data", "tests/released", "tests/sources", "tests/tensor_extension"]
TESTS_WITHOUT_RAY = [
    "tests/cli/test_datasets.py",
    "tests/cli/test_transforms.py",
    "tests/codecs/test_regions.py",
    "tests/loader/test_batches.py",
    "tests/pipeline/test_pixels.py",
    "tests/pipeline/test_samples.py",
    "tests/storage/test_packing.py",
    "tests/targets/test_parity.py",
    "tests/transforms/test_policies.py",
    # Triton's interpreter is slow. torchvision 0.26 ignores NEAREST_EXACT for masks, unlike 0.29 and tvprep,
    # and refuses the interpolation that one test names as a string.
    "-k=not cuda and not (test_crops_pads_flips_and_resizes and exact) and not only_pil_can_do",
]
TESTS_WITH_EXTRAS = [
    "tests/gpu/test_kernels.py",
    "tests/gpu/test_nvjpeg.py",
    "tests/ray_data/test_batches.py",
    "tests/ray_data/test_executions.py",
    "tests/ray_data/test_lineage.py",
    "tests/ray_data/test_predict.py",
    "tests/ray_train/test_routes.py",
    "tests/sources/test_coco.py",
    "tests/tensor_extension",
]
USERS_SCRIPT = """\
from typing import assert_type

import torch
from torchvision.transforms import v2  # type: ignore[import-untyped]

from preprocessors import Boxes, Loader, Pipeline, TorchVisionPreprocessor, pack
from tensor_extension import is_tensor_type

assert_type(Pipeline(v2.CenterCrop(8), targets={"boxes": Boxes("XYWH")}).explain(), str)
assert_type(TorchVisionPreprocessor(["image"], v2.CenterCrop(8)).skipped, int)
assert_type(is_tensor_type(None), bool)
print(pack("photos", "packed")["rows"])
for batch in Loader("packed", batch_size=8, memory_format=torch.channels_last):
    print(batch["image"])

# Under --strict, an ignored error that does not occur is itself an error.
Loader("packed", batch_size="8")  # type: ignore[arg-type]
Pipeline(None, sede=0)  # type: ignore[call-arg]
"""


def run(*command: object, cwd: Path, **variables: str) -> None:
    words = list(map(str, command))
    print("+", shlex.join(words), flush=True)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(words, cwd=cwd, env=inherited | variables, check=True)


class Environment:
    """A virtual environment, with a kernel cache and an empty working folder of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / "work"
        venv.create(folder, with_pip=True, symlinks=True)
        self.work.mkdir(exist_ok=True)
        [self.packages] = folder.glob("lib/python*/site-packages")

    def run(self, program: str, *arguments: object, **variables: str) -> None:
        cache = str(self.folder / "cache")
        run(self.folder / "bin" / program, *arguments, cwd=self.work, TVPREP_CACHE_DIR=cache, **variables)

    def install(self, *requirements: object) -> None:
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)

    def test(self, *arguments: str) -> None:
        self.run("python", "-m", "pytest", "--quiet", "-rfE", "--tb=short", "-p", "tests.optional", *arguments)

    def demo(self) -> None:
        """Among modules of the user's that have the package's name."""
        (self.work / "preprocessors.py").write_text("from torchvision.transforms import v2\ntrain = v2.CenterCrop(8)\n")
        self.run("tvprep", "--version")
        self.run("tvprep", "explain", "preprocessors:train", PYTHONPATH=str(self.work))
        self.run("tvprep", "demo", "--rows", 200, PYTHONPATH=str(self.work))
        assert (self.work / "tvprep-demo.png").stat().st_size
        (self.work / "preprocessors.py").unlink()


def routes(folder: Path, checkout: Path, wheel: Path, sdist: Path) -> None:
    base = Environment(folder / "wheel")
    base.install(f"{wheel}[ray]")
    base.demo()
    base.install("mypy")
    (base.work / "script.py").write_text(USERS_SCRIPT)
    base.run("mypy", "--strict", "script.py")

    base.run("pip", "uninstall", "--quiet", "--yes", "tvprep")  # the others borrow only its dependencies
    for name, requirement in ("sdist", f"{sdist}[ray]"), ("git", f"git+{checkout.as_uri()}"):
        environment = Environment(folder / name)
        (environment.packages / "base.pth").write_text(str(base.packages))
        environment.install(requirement)
        environment.demo()


def lowest(folder: Path, checkout: Path, wheel: Path, sdist: Path, thorough: bool) -> None:
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    core, extras = project["dependencies"], [line for name in EXTRAS for line in project["optional-dependencies"][name]]
    environment = Environment(folder / "lowest")
    for path in checkout.iterdir():
        if path.name not in SOURCE:  # so that they test the wheel
            (environment.work / path.name).symlink_to(path)

    environment.install(wheel, *pins(core), "hypothesis", "pytest", "scipy")
    assert not (environment.packages / "ray").exists()
    environment.test(*QUICK_WITHOUT_RAY)
    if thorough:
        environment.test(*TESTS_WITHOUT_RAY)
    environment.install(f"{wheel}[{','.join(EXTRAS)}]", *pins(core + extras))
    environment.demo()
    environment.test(*QUICK_WITH_EXTRAS)
    if thorough:
        environment.test(*TESTS_WITH_EXTRAS)


def pins(requirements: list[str]) -> list[str]:
    """Each `name>=bound` as `name==bound`. Where a name comes twice, the later one counts."""
    return [f"{name}=={bound}" for name, bound in dict(line.split(">=") for line in requirements).items()]


def build(folder: Path) -> tuple[Path, Path, Path]:
    """A clone, and the wheel and sdist. The wheel is built from the sdist."""
    run("git", "clone", "--quiet", ROOT, "checkout", cwd=folder)
    builder = Environment(folder / "builder")
    builder.install("build")
    builder.run("python", "-m", "build", "--quiet", "--outdir", folder, folder / "checkout")
    return folder / "checkout", next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="routes or lowest")
    parser.add_argument("--thorough", action="store_true")
    arguments = parser.parse_args()
    parts = {"routes": routes, "lowest": functools.partial(lowest, thorough=arguments.thorough)}
    names = arguments.parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"No such part: {unknown.pop()}.")
    for name in names:
        with tempfile.TemporaryDirectory(prefix="tvprep-") as temporary:
            try:
                parts[name](Path(temporary), *build(Path(temporary)))
            except subprocess.CalledProcessError:
                sys.exit(f"{name}: the last command failed.")
        print(f"{name}: passed.", flush=True)


if __name__ == "__main__":
    main()

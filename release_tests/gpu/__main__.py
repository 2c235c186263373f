import argparse
import sys
from pathlib import Path

from release_tests import gpu
from release_tests.gpu import carry, runner


def absolute(text: str) -> Path:
    return Path(text).resolve()


parser = argparse.ArgumentParser(
    "python -m release_tests.gpu", description=gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
commands = parser.add_subparsers(dest="command", required=True)
gather = commands.add_parser("gather", help="download wheels, and copy photos, into carry/")
gather.add_argument("photos", type=absolute, help="a folder of JPEGs")
gather.add_argument("--python", default="3.12", help="the version on the GPU's machine")
gather.add_argument("--also", nargs="+", default=[], metavar="PACKAGE", help="others that it lacks")
run = commands.add_parser("run", help="exits with 1 if anything failed or had no time; a missed target is only printed")
run.add_argument("--photos", type=absolute, default=gpu.CARRY / "photos")
run.add_argument("--out", type=absolute, default=gpu.ROOT / "build" / "gpu", help="for the logs and results.jsonl")
run.add_argument("--seconds", type=float, default=470, help="for all of it")
run.add_argument("--tiny", action="store_true", help="tries this command, also without a GPU; it judges no target")
arguments = parser.parse_args()
if arguments.command == "gather":
    carry.gather(arguments.photos, arguments.python, arguments.also)
else:
    sys.exit(0 if runner.run(arguments.photos, arguments.out, arguments.seconds, arguments.tiny) else 1)

"""Run each part in a process of its own, with its share of the time, so that no crash or hang loses the others."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from release_tests.gpu import ROOT, carry, results

_SHARES = {"checks": 190, "resident": 25, "files": 37}  # Time that a part leaves goes to the later ones.
_GRACE = 5  # seconds for an interrupted part to say where it was


@dataclass
class Runner:
    out: Path
    variables: dict[str, str]
    passed: bool = True

    def start(self, name: str, arguments: Sequence[object], cores: int | None = None) -> subprocess.Popen[bytes]:
        """A process that begins with few cores sizes its thread pools to them."""
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        with (self.out / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | self.variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
                preexec_fn=lambda: os.sched_setaffinity(0, allowed),
            )

    def finish(self, name: str, process: subprocess.Popen[bytes], deadline: float, lines: int = 25) -> bool:
        """Wait for it, print the end of its log, and say whether it passed."""
        try:
            outcome = "FAILED" if process.wait(max(0, deadline - time.monotonic() - _GRACE)) else "done"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
            process.wait()
        log = (self.out / f"{name}.log").read_text(errors="replace").splitlines()
        print(f"\n{name}: {outcome}", *(f"  {line[:200]}" for line in log[-lines:]), sep="\n", flush=True)
        results.record(self.out, part=name, outcome=outcome)
        self.passed &= outcome == "done"
        return outcome == "done"


def run(photos: Path, out: Path, seconds: float, tiny: bool) -> bool:
    end, available = time.monotonic() + seconds, len(os.sched_getaffinity(0))
    carry.jpegs_in(photos)
    results.begin(out)
    timed = [(f"resident-{name}", "resident", name, None) for name in results.RECIPES]
    timed += [(f"files-{cores}", "files", cores, cores) for cores in results.CORES if cores <= available]
    shares = [_SHARES["checks"], *(_SHARES[kind] for _, kind, _, _ in timed)]

    def next_deadline() -> float:
        now, total = time.monotonic(), sum(shares)
        return now + (end - now) * shares.pop(0) / total

    with tempfile.TemporaryDirectory(prefix="tvprep-") as work:
        print("From carry/:", ", ".join(carry.unpack(Path(work, "site"))) or "nothing", flush=True)
        path = [str(ROOT), f"{work}/site", *filter(None, [os.environ.get("PYTHONPATH")])]
        runner = Runner(out, {"PYTHONPATH": os.pathsep.join(path)})
        if tiny and not torch.cuda.is_available():  # A part's own imports load Triton before it could set this.
            runner.variables["TRITON_INTERPRET"] = "1"
        part = "release_tests.gpu.parts", photos, work, out, *["--tiny"] * tiny
        if not runner.finish("machine", runner.start("machine", [*part, "machine"]), end):
            return False

        deadline, preparing = next_deadline(), runner.start("prepare", [*part, "prepare"])  # It times nothing.
        try:
            checked = runner.finish("checks", runner.start("checks", _checks(available, tiny)), deadline)
        except BaseException:
            deadline = 0
            raise
        finally:
            runner.finish("prepare", preparing, deadline)
        for name, kind, argument, cores in timed:
            runner.finish(name, runner.start(name, [*part, kind, argument], cores), next_deadline())

    doubt = "this was a tiny run" if tiny else None if checked else "the checks did not pass"
    summary = "\n".join(results.summary(results.read(out), doubt))
    (out / "summary.txt").write_text(summary + "\n")
    print(f"\n{summary}\n\n{out} has the logs and {results.FILE}.")
    return runner.passed


def _checks(cores: int, tiny: bool) -> list[object]:
    """Those that need Ray skip where it is not installed. A tiny run imports every file too."""
    options: list[object] = ["pytest", "-m", "gpu", "-p", "tests.optional", "-p", "no:cacheprovider"]
    options += ["-v", "--tb=short", "-rsfE", "--disable-warnings", "--continue-on-collection-errors"]
    if cores >= 4 and importlib.util.find_spec("xdist"):
        options += ["-n", min(cores // 2, 8), "--dist", "loadgroup"]
    return [*options, *["-k", "test_nvjpeg"] * tiny, "tests"]

"""Everything on a real GPU, also on a machine that has no network and lacks some packages.

python -m release_tests.gpu gather PHOTOS    # where there is a network: fills carry/
python -m release_tests.gpu run              # on the GPU's machine: the checks, then the benchmarks
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CARRY = ROOT / "carry"

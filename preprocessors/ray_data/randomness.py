"""Tell, without running it, whether a preprocessor may augment."""

from collections.abc import Iterator
from typing import NamedTuple

from ray.data import Preprocessor
from ray.data.preprocessors import TorchVisionPreprocessor as RaysPreprocessor
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends import is_patched, lower
from preprocessors.pipeline.planning.plan import TO_PIL, Plan
from preprocessors.ray_data import internals
from preprocessors.ray_data.chains import members_of
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor

_PLAIN = (*TO_PIL, v1.Resize, v2.Resize, v1.Normalize, v2.Normalize)  # also with options that no kernel has


class Suspect(NamedTuple):
    name: str
    draws: bool  # or else it is code that we cannot see into

    def __str__(self) -> str:
        return f"{self.name} is random" if self.draws else f"{self.name} is your own code, which may be random"


def suspect_in(preprocessor: Preprocessor) -> Suspect | None:
    """The first step that draws, or else the first that may."""
    found = [suspect for member in members_of(preprocessor) for suspect in _suspects(member)]
    return max(found, key=lambda suspect: suspect.draws, default=None)


def _suspects(member: Preprocessor) -> Iterator[Suspect]:
    if isinstance(member, TorchVisionPreprocessor):
        pipeline = member.processor.pipeline
        plan, code = pipeline.plan(), pipeline.user_code(pipeline.plan())
    elif type(member) is RaysPreprocessor:
        plan = Plan(lower(internals.transform_in(member)))
        code = [(call.name, call.transform) for call in plan.calls]
    else:
        if type(member).__module__.partition(".")[0] != "ray":
            yield Suspect(type(member).__name__, False)
        return
    yield from (Suspect(node.step.name, True) for node in plan.nodes if node.op.random)
    yield from (Suspect(name, False) for name, step in code if type(step) not in _PLAIN or is_patched(step))

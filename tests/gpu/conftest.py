import pytest

from preprocessors.pipeline.backends import on_gpu


@pytest.fixture(autouse=True, scope="module")
def real_tiles():
    """The interpreter's larger tiles would hide mistakes at their edges."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_gpu, "_tile", on_gpu.GPU_TILE)
        yield

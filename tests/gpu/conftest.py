import pytest

from preprocessors.gpu import tiles


@pytest.fixture(autouse=True, scope="module")
def real_tiles():
    """The interpreter's larger tiles would hide mistakes at their edges."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_tile", tiles.GPU_TILE)
        yield

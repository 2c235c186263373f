import pytest

from tests.formats.routes import ROUTES


@pytest.fixture
def route(request):
    if "ray" in request.param.split():
        request.getfixturevalue("ray_cluster")
    return ROUTES[request.param]

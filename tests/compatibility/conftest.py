import pytest

from compatibility.folders import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of each release in turn."""
    return request.param

import pytest

from ..support.helpers import BETWEEN_PROCESSES


@pytest.fixture(params=BETWEEN_PROCESSES)
def route(request):
    """A transport that joins two processes."""
    return request.param

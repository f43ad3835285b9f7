import pytest

from tests.verify.stand_in_host import StandInHost


@pytest.fixture
def host(node):
    return StandInHost.tuned(node)

import contextlib
from pathlib import Path

import pytest

from nodetune.lab.vm import Spec
from tests.lab.node import LabNode
from tests.lab.saved_states import STOCK, TUNED, SavableNode, saved


def pytest_collection_modifyitems(items):
    """Mark the scenarios. The tests in unit/ start nothing, and run with all the others."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.lab)


@contextlib.contextmanager
def _starter(tmp_path_factory, session):
    nodes, failed_before = [], session.testsfailed

    def start(state=None, *, sockets=1, **options):
        """Resume a saved state. With none, boot the disk that the options of `Spec` describe."""
        folder, spec = tmp_path_factory.mktemp("lab"), Spec(sockets=sockets, **options)
        node = SavableNode(folder, spec, saved(state, sockets)) if state else LabNode(folder, spec)
        nodes.append(node)
        node.up(print, may_install=True)
        return node

    try:
        yield start
    finally:
        for node in nodes:
            node.down(keep_console=session.testsfailed > failed_before)


@pytest.fixture
def start(tmp_path_factory, request):
    """Starts nodes that last for the test."""
    with _starter(tmp_path_factory, request.session) as start_one:
        yield start_one


@pytest.fixture(scope="class")
def start_shared(tmp_path_factory, request):
    """Starts nodes that last for the class."""
    with _starter(tmp_path_factory, request.session) as start_one:
        yield start_one


@pytest.fixture(scope="module")
def boot(tmp_path_factory, request):
    """Starts nodes that last for the module."""
    with _starter(tmp_path_factory, request.session) as start_one:
        yield start_one


@pytest.fixture(scope="module")
def lab(boot):
    """An untuned node of 4 CPUs, for a module whose tests are steps."""
    return boot(STOCK)


@pytest.fixture
def tuned(start):
    """A tuned node of 8 CPUs, which the test may leave in any state."""
    return start(TUNED, sockets=2)

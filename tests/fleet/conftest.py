import pytest

from tests import forks


@pytest.fixture
def deploy(stock):
    """Runs a script with pyinfra on the stand-in node, and returns what pyinfra printed."""

    def run(script, *options, expect=0):
        path = stock.inventory.with_name("deploy.py")
        path.write_text(
            "import json\nfrom pyinfra import host\n"
            "from pyinfra.operations import server\n"
            f"from nodetune import facts, operations\n{script}\n"
        )
        done = forks.python(
            "-m", "pyinfra", *(options or ["-y"]), stock.inventory, path, input="\n"
        )
        assert done.returncode == expect, done.stderr
        return done

    return run

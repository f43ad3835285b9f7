"""The image for the probe's pods, with a stand-in for what ctr prints."""

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node.linux import commands
from nodetune.node.pods import sandbox_image

STORED = "docker.io/rancher/mirrored-pause:3.6"


@pytest.fixture
def find(monkeypatch):
    def run(config, *, running=None, stored=STORED):
        answers = {
            "images": f"example.invalid/app:1\n{stored}\nsha256:0a\n",
            "containers": "CONTAINER IMAGE RUNTIME\n" + (f"0b {running} runc\n" if running else ""),
            "dump": config,
        }
        monkeypatch.setattr(
            commands, "run", lambda words, _: next(answers[w] for w in words if w in answers)
        )
        return sandbox_image.find(["dump"], [])

    return run


@pytest.mark.parametrize(
    ("named", "stored"),
    [
        ("rancher/mirrored-pause:3.6", STORED),
        (f"index.{STORED}", STORED),
        ("pause", "docker.io/library/pause:latest"),
        ("localhost:5000/pause:3@sha256:0c", "localhost:5000/pause@sha256:0c"),
    ],
)
def test_the_configured_name_is_completed_as_containerd_does(find, named, stored):
    assert find(f"  sandbox = '{named}'", stored=stored) == stored


def test_the_image_of_a_running_sandbox_comes_before_the_configuration(find):
    assert find('sandbox_image = "example.invalid/app:1"', running=STORED) == STORED


def test_a_missing_image_is_not_pulled(find):
    with pytest.raises(NodetuneError, match="pulls nothing"):
        find('sandbox_image = "example.invalid/pause:3"')

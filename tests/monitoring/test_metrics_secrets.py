"""How the metrics' token and key reach a node, and leave it."""

import base64
import re
import stat
import tarfile
import zlib

import pytest

from nodetune.model import paths
from nodetune.model.errors import InputError, NodetuneError
from nodetune.monitoring import secrets
from nodetune.node.apply import image_tuning
from nodetune.node.knobs.knob import DesiredState
from nodetune.profiles import loading
from tests import forks

FOLDER = "/etc/nodetune-metrics"
NAMES = ("token", "tls.key", "tls.crt")


@pytest.fixture
def folder(tmp_path):
    secrets.ensure(tmp_path / "secrets")
    return tmp_path / "secrets"


@pytest.fixture
def apply(node, folder):
    def run(token_file=f"{FOLDER}/token"):
        plan = node.desired(metrics={"token_file": token_file, "secrets": str(folder)}).plan
        wanted = secrets.for_nodes(node.profile.metrics)
        return node.converge(DesiredState(plan, b"program", secrets=wanted))[0]

    return run


@pytest.fixture
def profile(nodetune, stock, tmp_path):
    """What `monitoring` writes. The node notes each command line that it is sent."""
    assert nodetune("monitoring", "--out", tmp_path).returncode == 0
    script = stock.shell.read_text()
    noting = f'printf "%s\\n" "$@" >> {tmp_path}/command-lines\nexec'
    stock.shell.write_text(script.replace("exec", noting, 1))
    return tmp_path / "metrics.toml"


def shows_a_secret(text, folder):
    """Also looks into what nodetune packs for a node, and into its answers."""
    for packed in re.findall(r"eJ[A-Za-z0-9+/=]{20,}", text):
        text += zlib.decompress(base64.b64decode(packed)).decode()
    key_line = (folder / "tls.key").read_text().splitlines()[1]
    return (folder / "token").read_text().strip() in text or key_line in text


def assert_installed(node, folder):
    for name in NAMES:
        assert node.read(f"{FOLDER}/{name}") == (folder / name).read_text()
        assert stat.S_IMODE(node.path(f"{FOLDER}/{name}").stat().st_mode) == 0o600


def test_apply_installs_them_unseen_and_rollback_removes_them(nodetune, stock, profile, tmp_path):
    folder, before = tmp_path / "secrets", stock.persistent_files()

    def run(command, *options):
        done = nodetune(command, stock.inventory, *options)
        return done.stdout + done.stderr

    said = run("apply", "--profile", profile, "--dry", "--diff")
    assert f"{FOLDER}/token" in said
    said += run("apply", "--profile", profile, "--yes", "--diff", "--json")
    assert_installed(stock, folder)
    said += run("capture", "--out", tmp_path)
    with tarfile.open(tmp_path / "@local.tar.gz") as capture:
        said += "".join(capture.extractfile(m).read().decode() for m in capture if m.isfile())
    for top in ("tmp", "run", "var", "etc/nodetune"):
        found = [path for path in stock.path(top).rglob("*") if path.is_file()]
        said += "".join(path.read_text(errors="replace") for path in found)
    assert str(folder) not in stock.read(paths.PLAN)
    said += run("rollback", "--yes", "--diff")
    assert not shows_a_secret(said + (tmp_path / "command-lines").read_text(), folder)
    assert stock.persistent_files() == before


def test_pyinfra_prints_none_of_them_at_its_most_verbose(stock, profile, tmp_path):
    script = tmp_path / "deploy.py"
    tune = f"operations.tune(profile={str(profile)!r})\n"
    script.write_text(f"from nodetune import operations\n{tune}{tune}")
    done = forks.python("-m", "pyinfra", "-y", "-vvv", "--debug", stock.inventory, script)
    assert done.returncode == 0, done.stderr
    assert_installed(stock, tmp_path / "secrets")
    said = done.stdout + done.stderr + (tmp_path / "command-lines").read_text()
    assert not shows_a_secret(said, tmp_path / "secrets")


def test_no_snapshot_holds_them_and_a_second_apply_changes_nothing(node, apply, folder):
    apply()
    assert not shows_a_secret(repr(node.platform().snapshot), folder)
    assert apply() == []


def test_a_new_token_replaces_the_old(node, apply, folder):
    apply()
    (folder / "token").write_text("another\n")
    assert apply() == [f"write the secret {FOLDER}/token"]
    assert_installed(node, folder)


def test_they_stay_while_the_profile_names_their_place(node, apply, folder):
    apply()
    assert node.apply(metrics={"token_file": f"{FOLDER}/token"})[0] == []
    assert_installed(node, folder)
    node.apply()
    assert not node.path(FOLDER).exists()


def test_copies_that_a_deploy_put_there_keep_working_and_are_taken_over(node, apply, folder):
    before = node.persistent_files()
    for name in NAMES:
        node.write(f"{FOLDER}/{name}", (folder / name).read_text())
    node.apply(metrics={"token_file": f"{FOLDER}/token"})
    assert node.read(f"{FOLDER}/token") == (folder / "token").read_text()
    apply()
    assert_installed(node, folder)
    node.rollback()
    assert node.persistent_files() == before


def test_someone_elses_key_is_not_replaced(node, apply):
    node.write("/etc/site/tls.key", "theirs\n")
    with pytest.raises(NodetuneError, match=r"/etc/site/tls\.key .* did not put there"):
        apply("/etc/site/token")
    node.rollback()
    assert node.read("/etc/site/tls.key") == "theirs\n"


def test_an_image_keeps_none(node, apply):
    apply()
    node.facts.update(image=True, history=[])
    root = node.platform()
    for step in image_tuning.steps(root, DesiredState(root.plan)):
        node.execute(step.now)
    assert not node.path(FOLDER).exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("token", "\n", "token is empty"),
        ("tls.key", "no key\n", "not a certificate and its key"),
        ("tls.crt", None, "tls.crt: No such file"),
    ],
)
def test_a_folder_that_nodes_could_not_use_is_refused(apply, folder, name, text, cause):
    (folder / name).unlink()
    if text:
        (folder / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        apply()


def test_the_folder_needs_a_place_on_the_node():
    with pytest.raises(InputError, match=r"metrics\.secrets needs metrics\.token_file"):
        loading.merge([loading.check({"metrics": {"secrets": "secrets"}}, "test")])

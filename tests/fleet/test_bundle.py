import base64
import os
import pkgutil
import subprocess
import sys
import tracemalloc
import zipfile
import zlib

import pytest

from nodetune.fleet import bundle
from nodetune.model.errors import NodetuneError
from nodetune.node import main

NODE_PYTHON = os.environ.get("NODETUNE_TEST_PYTHON39", sys.executable)
CALLED_IN_A_COMMAND = [
    "snapshots.live:snapshot",
    "apply.executor:execute",
    "tiers.observation:observe_window",
    "probes.audit:audit",
    "probes.jitter:probe",
    "probes.static_pods:probe",
    "probes.room:least_requests",
    "apply.lock:acquire",
    "apply.image:snapshot",
    "apply.image:execute",
    "gpu.on_demand:samples",
    "probes.gpu_access:probe",
    "gpu.health.examination:examine",
]


def call(target, arguments):
    command = bundle.command(target, arguments).replace(bundle.NODE_PYTHON, f"{NODE_PYTHON} -S", 1)
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    return bundle.answer(f"a login banner\n{done.stdout}", done.stderr)


def test_every_module_and_template_loads_from_the_zipapp_alone(tmp_path):
    path = tmp_path / "nodetune-node"
    path.write_bytes(bundle.zipapp())
    modules = [
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in zipfile.ZipFile(path).namelist()
        if name.startswith("nodetune/") and name.endswith(".py")
    ]
    script = (
        f"import sys; sys.path.insert(0, {str(path)!r}); import {', '.join(modules)};"
        "print(nodetune.files.rendering.render('sysctl.conf', values={'a': 1}))"
    )
    assert "-a = 1" in subprocess.check_output([NODE_PYTHON, "-IS", "-c", script], text=True)


def test_the_zipapp_is_reproducible():
    script = "import sys, nodetune.fleet.bundle as b; sys.stdout.buffer.write(b.zipapp())"
    assert subprocess.check_output([sys.executable, "-c", script]) == bundle.zipapp()


@pytest.mark.parametrize("target", CALLED_IN_A_COMMAND)
def test_remote_functions_need_only_the_standard_library_and_fit_in_a_command(target):
    assert len(bundle.command(f"nodetune.node.{target}", {})) < 100_000
    with pytest.raises(NodetuneError, match="unexpected keyword argument 'unheard_of'"):
        call(f"nodetune.node.{target}", {"unheard_of": 1})


def test_arguments_stay_text():
    text = "$(false) 'a' \"b\"\n`c`"
    assert call("nodetune.node.linux.envfile:parse", {"text": f"A={text}"}) == {
        "A": text.split("\n")[0]
    }


def test_a_wrong_sudo_password_is_named():
    with pytest.raises(NodetuneError, match="sudo refused the password"):
        bundle.answer("", "Sorry, try again.\n")


def test_hosts_share_one_copy_of_a_command():
    target = "nodetune.node.snapshots.live:snapshot"
    assert bundle.command(target, {"sysctls": []}) is bundle.command(target, {"sysctls": []})


def answer_line(value):
    return "nodetune-answer:" + bundle.pack(value)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\x1b]0;root@gpu-1\x07", "\n"),
        ("Last login: today", "\r\nlogout"),
        (b"Gr\xfc\xdfe \x85".decode(errors="replace"), "\n"),
        (b"Gr\xfc\xdfe \x85".decode(errors="surrogateescape"), "\n"),
        ("nodetune-answer: is what this banner says\n", "\n"),
        ("", "\n+ " + bundle.command("nodetune.model.errors:NodetuneError", {})),
    ],
    ids=["title", "no-newline", "latin-1", "latin-1-escaped", "mark", "echoed-command"],
)
def test_noise_around_an_answer_is_passed_over(before, after):
    assert bundle.answer(before + answer_line({"result": [1]}) + after) == [1]


def test_an_answer_cut_at_any_byte_is_an_error_that_says_so():
    line = answer_line({"result": list(range(40))}).rstrip("=")
    for end in range(len("nodetune-answer:") + 1, len(line)):
        with pytest.raises(NodetuneError, match="cut short or damaged"):
            bundle.answer(line[:end])


@pytest.mark.parametrize("content", [b"[]", b"{}", b"{", b"\xff", b"[" * 100_000], ids=len)
def test_an_answer_of_another_form_is_an_error(content):
    with pytest.raises(NodetuneError, match="cut short or damaged"):
        bundle.answer("nodetune-answer:" + base64.b64encode(zlib.compress(content)).decode())


def test_an_answer_is_not_unpacked_past_its_limit():
    packer = zlib.compressobj(1)
    packed = b"".join(packer.compress(bytes(1 << 20)) for _ in range(256)) + packer.flush()
    line = "nodetune-answer:" + base64.b64encode(packed).decode()
    tracemalloc.start()
    try:
        with pytest.raises(NodetuneError, match="limit of 64 MiB"):
            bundle.answer(line)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", main._COMMANDS)
def test_each_command_of_the_node_program_names_a_function(command):
    function, _ = main._COMMANDS[command]
    assert callable(pkgutil.resolve_name(f"nodetune.node.{function}"))

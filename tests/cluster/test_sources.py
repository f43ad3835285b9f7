import gzip
import json
import math
import ssl
import subprocess
import time

import pytest
import yaml

from nodetune.cluster import manifests
from nodetune.cluster.fetching import Fetcher
from nodetune.cluster.objects import ApiNode
from nodetune.cluster.sources import NodeSamplers, Prometheus
from nodetune.model.errors import InputError, NodetuneError
from nodetune.model.gpu import Sample
from tests.stand_ins.proxy import http_server


def test_a_pod_with_good_quiet_samples_is_evicted(small):
    small.start().cycle()
    assert small.api.evicted == ["idle"]


@pytest.mark.parametrize("age_s", [0, 30])
@pytest.mark.parametrize("value", ["0", math.nan, math.inf, -1, 101, False, [], 10**400], ids=type)
def test_one_sample_that_is_not_a_percentage_stops_an_eviction(small, caplog, value, age_s):
    small.figures = lambda name, age: {"gpu_busy": value} if age == age_s else {}
    assert small.start().cycle()["pods"]["jobs/idle"]["reason"].startswith("unmeasured")
    assert (small.api.evicted, "a sample's gpu_busy" in caplog.text) == ([], True)


@pytest.mark.parametrize("figures", [{"gpu_busy": None}, {"cpu_wait": -1}, {"cpu_busy": "x"}])
def test_a_pod_stops_being_idle_as_soon_as_its_samples_go_wrong(small, figures):
    small.api.objects["pods"].pop()
    process = small.start()
    assert process.cycle()["pods"]["jobs/idle"]["idle"]
    small.figures = lambda name, age: figures
    assert not process.cycle()["pods"]["jobs/idle"]["idle"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda report: report.update(gpus=[None]),
        lambda report: report.update(now_s=math.nan),
        lambda report: report.update(columns=[{}]),
        lambda report: report.update(columns=["x"] * len(report["columns"])),
        lambda report: report["gpus"][0].update(pods=["text"]),
        lambda report: report["gpus"][0].update(uuid=[]),
        lambda report: report["gpus"][0].update(memory_total_mib="16Gi"),
        lambda report: report["gpus"][0]["pods"][0].update(since_s=None),
        lambda report: report["gpus"][0]["samples"].append([0]),
        lambda report: report["gpus"][0]["samples"].append(
            Sample(0, memory_mib_of_pods={"a": "b"})
        ),
        lambda report: report.update(
            columns=["time_s"], gpus=[{"uuid": "", "pods": [], "samples": [[0]] * 100_001}]
        ),
        lambda report: "[" * 100_000,
        lambda report: b"\xff\xfe",
    ],
)
def test_a_malformed_answer_only_silences_its_node(small, damage):
    def answer(handler):
        report = small.report(handler)
        return 200, damage(report) or json.dumps(report)

    small.answer = answer
    process = small.start()
    process.cycle()
    assert (process.telemetry.source.silent, small.api.evicted) == ({"a"}, [])


def test_an_older_nodes_columns_and_a_newer_ones_are_read(small):
    def answer(handler):
        report = small.report(handler)
        report["columns"] = [*report["columns"][:9], "later"]
        report["gpus"][0]["samples"] = [[*row[:9], {}] for row in report["gpus"][0]["samples"]]
        return 200, json.dumps(report)

    small.answer = answer
    small.start().cycle()
    assert small.api.evicted == ["idle"]


def sending(first, then, pause_s):
    def answer(handler):
        handler.wfile.write(first)
        while True:
            handler.wfile.write(then)
            time.sleep(pause_s)

    return answer


OK = b"HTTP/1.0 200 OK\r\n"


@pytest.mark.parametrize(
    ("answer", "deadline_s", "cause"),
    [
        (sending(OK + b"\r\n", b" ", 0.02), 0.2, "took over"),
        (sending(OK + b"Slow: ", b"a", 0.02), 0.2, "took over"),
        (sending(OK + b"\r\n", bytes(1 << 16), 0), 20, "over 8 MiB"),
        (lambda _: (200, gzip.compress(bytes(9 << 20)), ("Content-Encoding", "gzip")), 20, "8 MiB"),
        (lambda _: (302, "", ("Location", "/elsewhere")), 20, "status 302"),
    ],
)
def test_an_answer_has_a_deadline_a_size_limit_and_no_redirect(answer, deadline_s, cause):
    with http_server(answer) as server, pytest.raises(NodetuneError, match=cause):
        Fetcher(deadline_s=deadline_s).get(f"http://127.0.0.1:{server.server_port}").result()


def test_a_slow_answer_holds_up_no_other():
    def answer(handler):
        return sending(OK + b"\r\n", b" ", 0.02)(handler) if "slow" in handler.path else (200, "")

    with http_server(answer) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        answers = Fetcher().get_all((name, f"{url}/{name}", {}) for name in ("slow", "quick"))
        assert next(answers)[0] == "quick"


def test_a_node_that_asks_for_a_pause_gets_it(small):
    asked = []
    small.answer = lambda handler: asked.append(1) or (429, "", ("Retry-After", "60"))
    process = small.start()
    process.cycle()
    process.cycle()
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("latest", "encoder", "evicted"),
    [("0", "0", ["idle"]), ("NaN", "0", []), ("-1", "0", []), ("0", "60", []), ("text", "0", [])],
)
def test_prometheus_must_show_every_engine_idle_now(small, latest, encoder, evicted):
    now = time.time()

    def answer(handler):
        name = next((n for n in ("GPU_UTIL", "ENC_UTIL") if n in handler.path), "")
        values = [[now - age, encoder if "ENC" in name else "0"] for age in range(300, -1, -30)]
        values[-1][1] = latest if "GPU" in name else values[-1][1]
        labels = {"__name__": name, "UUID": "a", "namespace": "jobs", "pod": "idle"}
        return 200, json.dumps({"data": {"result": [{"metric": labels, "values": values}]}})

    small.answer = answer
    small.start(Prometheus(f"http://127.0.0.1:{small.port}", 30, None)).cycle()
    assert small.api.evicted == evicted


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    for name, valid in {"node": "IP:127.0.0.1", "other": "IP:127.0.0.1", "named": "DNS:n"}.items():
        request = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=ca -addext"
        files = f"subjectAltName={valid} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{request} {files}".split(), cwd=folder, check=True, capture_output=True)
    (folder / "token").write_text("secret")
    return folder


@pytest.mark.parametrize(
    ("serves", "trusted", "name", "read"),
    [
        ("node", "node", None, True),
        ("named", "named", "n", True),
        ("node", "other", None, False),
        ("named", "named", None, False),
        (None, "node", None, False),
    ],
)
def test_the_token_goes_only_to_a_verified_node(small, certificates, serves, trusted, name, read):
    tokens, context = [], serves and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if serves:
        context.load_cert_chain(certificates / f"{serves}.crt", certificates / f"{serves}.key")

    def answer(handler):
        tokens.append(handler.headers["Authorization"])
        return small.answer(handler)

    with http_server(answer, context) as server:
        files = certificates / "token", certificates / f"{trusted}.crt"
        source = NodeSamplers(server.server_port, *files, name)
        readings = list(source.read({"a": (ApiNode("a", {}, (), {}, "127.0.0.1"), [])}, 0))
    assert (len(readings), tokens) == ((1, ["Bearer secret"]) if read else (0, []))


def test_the_manifests_mount_the_nodes_ca_and_never_its_key(certificates, tmp_path):
    cert, key = ((certificates / f"node.{kind}").read_text() for kind in ("crt", "key"))
    (tmp_path / "ca.pem").write_text(key + cert, newline="\r\n")
    text = manifests.render(manifests.Installation("image", node_ca=tmp_path / "ca.pem"))
    found = {found["kind"]: found for found in yaml.safe_load_all(text)}
    spec = found["Deployment"]["spec"]["template"]["spec"]
    volume, mount = spec["volumes"][-1], spec["containers"][0]["volumeMounts"][-1]
    assert found["ConfigMap"]["data"] == {"ca.crt": cert}
    assert volume == {"name": mount["name"], "configMap": {"name": "nodetune-node-ca"}}
    assert f"--node-ca={mount['mountPath']}/ca.crt" in spec["containers"][0]["args"]
    with pytest.raises(InputError, match="must hold a CA's certificate"):
        manifests.render(manifests.Installation("image", node_ca=certificates / "node.key"))

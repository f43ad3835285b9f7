import base64

import pytest
import yaml

from nodetune.cluster import manifests
from nodetune.model.errors import InputError
from nodetune.monitoring import secrets


def by_kind(**options):
    text = manifests.render(manifests.Installation(**{"image": "image", **options}))
    return {found["kind"]: found for found in yaml.safe_load_all(text)}


@pytest.mark.parametrize("text", ["a: b\n- c", "{{ 1 }} \"'<&", "🙂", "null"])
def test_the_image_and_the_arguments_stay_text(text):
    found = by_kind(image=text, serve_args=[text, "$(HOME)"], namespace="123")
    [container] = found["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["args"][-2:]) == (text, [text, "$$(HOME)"])
    assert found["Namespace"]["metadata"]["name"] == "123"


@pytest.mark.parametrize(("evict", "writes"), [(False, set()), (True, {"create", "update"})])
def test_only_evict_grants_a_write(evict, writes):
    found = by_kind(evict=evict)
    rules = found["ClusterRole"]["rules"] + found["Role"]["rules"]
    assert {verb for rule in rules for verb in rule["verbs"]} - {"get", "list", "watch"} == writes


def pod_of(**options):
    return by_kind(**options)["Deployment"]["spec"]["template"]["spec"]


def test_by_default_the_nodes_are_verified_by_the_certificate_that_monitoring_makes():
    assert {
        "--source-token-file=/etc/nodetune/source-token",
        "--node-ca=/etc/nodetune/node-ca.crt",
        f"--node-server-name={secrets.SERVER_NAME}",
    } <= set(pod_of()["containers"][0]["args"])


@pytest.mark.parametrize(
    ("given", "has_token"),
    [(["--prometheus", "http://metrics:9090"], False), (["--prometheus=https://metrics"], True)],
)
def test_prometheus_gets_the_token_only_over_tls(given, has_token):
    arguments = " ".join(pod_of(serve_args=given)["containers"][0]["args"])
    assert ("--source-token-file" in arguments, "--node-" in arguments) == (has_token, False)


def test_no_password_is_put_in_a_pods_arguments():
    with pytest.raises(InputError, match="user name or a password") as refusal:
        pod_of(serve_args=["--prometheus", "https://ops:S3CRET@metrics"])
    assert "S3CRET" not in str(refusal.value)


def test_the_hpas_ca_is_published_without_its_key(tmp_path):
    made = secrets.ensure(tmp_path)
    (tmp_path / "ca.pem").write_text(made["ca.crt"] + made["tls.key"])
    bundle = by_kind(hpa_ca=tmp_path / "ca.pem")["APIService"]["spec"]["caBundle"]
    assert base64.b64decode(bundle).decode() == made["ca.crt"]
    with pytest.raises(InputError, match="must hold a CA's certificate"):
        by_kind(hpa_ca=tmp_path / "tls.key")


def test_a_tuners_profile_cannot_name_secrets_that_its_pods_lack(tmp_path):
    (tmp_path / "a.toml").write_text('metrics = {token_file = "/etc/t", secrets = "/home/s"}')
    with pytest.raises(InputError, match=r"a\.toml has metrics\.secrets"):
        manifests.tuner("image", "tuner", [tmp_path / "a.toml"])

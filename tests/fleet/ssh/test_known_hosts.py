"""known_hosts files as people save them, and as a cut-off run leaves them."""

import base64

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from paramiko import HostKeys, PKey, SSHException

from nodetune.fleet.ssh import known_hosts


def key_of(seed):
    public = Ed25519PrivateKey.from_private_bytes(bytes([seed]) * 32).public_key()
    return public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def found(path, host):
    keys = known_hosts.KnownHosts([str(path), str(path.with_name("absent"))]).get(host)
    return keys and [f"{key.get_name()} {key.get_base64()}" for key in keys.values()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_spelling_of_the_file_gives_the_same_keys(tmp_path, encoding, ending):
    lines = [
        f"GPU-1,[gpu-1]:2222\t{key_of(1)} a comment",
        f"gpu-1 {key_of(2)}",
        f"@cert-authority * {key_of(3)}",
        f"{HostKeys.hash_host('gpu-2')} {key_of(4)}",
        f"gpu-3 {key_of(5)}",
        f"@revoked * {key_of(5)}",
        f"|1|cut {key_of(6)}",
        f"gpu-4 {key_of(6)[:41]}",
    ]
    (path := tmp_path / "known_hosts").write_text(ending.join(lines), encoding)
    assert found(path, "gpu-1") == found(path, "[gpu-1]:2222") == [key_of(1)]
    assert found(path, "gpu-2") == [key_of(4)]
    assert found(path, "gpu-3") is found(path, "gpu-4") is None


def test_a_key_is_not_added_to_a_line_that_was_cut_off(tmp_path):
    (path := tmp_path / "known_hosts").write_text(f"gpu-1 {key_of(1)}")
    key = PKey.from_type_string("ssh-ed25519", base64.b64decode(key_of(2).split()[1]))
    known_hosts.add(str(path), "gpu-2", key)
    assert (found(path, "gpu-1"), found(path, "gpu-2")) == ([key_of(1)], [key_of(2)])


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "known_hosts").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(SSHException, match="limit of 64 MiB"):
        found(tmp_path / "known_hosts", "gpu-1")

from types import SimpleNamespace

from nodetune.fleet import parallel


def test_an_unexpected_exception_is_one_hosts_failure():
    remotes = [SimpleNamespace(name=name, close=lambda: None) for name in ("", "good")]
    found = parallel.each(remotes, lambda remote: 4 // len(remote.name))
    assert found["good"] == 1
    assert str(found[""]).startswith("unexpected ZeroDivisionError")

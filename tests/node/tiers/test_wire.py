import random

from hypothesis import given
from hypothesis import strategies as st

from nodetune.node.tiers.agent import wire
from tests.stand_ins.runtime import MESSAGES, frame


@given(st.text(), st.binary(), st.integers(0, 2**63 - 1))
def test_messages_agree_with_the_protobuf_library(method, payload, timeout):
    theirs = MESSAGES["Request"](method=method, payload=payload, timeout_nano=timeout)
    assert (
        MESSAGES["Request"].FromString(wire.encode({2: method, 3: payload, 4: timeout})) == theirs
    )
    ours = wire.Message(theirs.SerializeToString())
    assert (ours.text(2), ours.data(3), ours.number(4)) == (method, payload, timeout)


@given(st.lists(st.binary(max_size=300), max_size=5), st.integers(1, 50))
def test_frames_arrive_whole_however_the_bytes_are_split(bodies, step):
    data, reader = b"".join(frame(1, 3, 1, body) for body in bodies), wire.FrameReader()
    read = [f.body for at in range(0, len(data), step) for f in reader.feed(data[at : at + step])]
    assert read == bodies


def test_damaged_frames_are_read_or_refused_and_nothing_else():
    seeded, refused = random.Random(4), 0
    pod = {"name": "a", "labels": [{"key": "k", "value": "v"}], "linux": {"cgroup_parent": "/x"}}
    payload = MESSAGES["PodCall"](pod=pod).SerializeToString()
    whole = frame(1, 1, 1, MESSAGES["Request"](method="m", payload=payload).SerializeToString()) * 2
    for _ in range(5000):
        damaged = bytearray(whole)
        for _ in range(seeded.randint(1, 4)):
            damaged[seeded.randrange(len(damaged))] = seeded.randrange(256)
        try:
            for found in wire.FrameReader().feed(damaged):
                wire.Message(found.body).message(3).message(1).mapping(5)
        except wire.WireError:
            refused += 1
    assert 0 < refused < 5000

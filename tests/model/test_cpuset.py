import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetune.model.cpuset import MAX_CPUS, CpuSet
from nodetune.model.errors import InputError

cpu_ids = st.sets(st.integers(0, 70) | st.integers(0, MAX_CPUS - 1))


@given(cpu_ids)
def test_lists_and_masks_read_back_as_the_same_cpus(ids):
    cpus = CpuSet.of(ids)
    assert list(CpuSet.parse(str(cpus))) == sorted(ids)
    assert CpuSet.from_mask(cpus.as_mask()) == cpus


@given(cpu_ids, cpu_ids)
def test_cpu_sets_behave_as_python_sets(left, right):
    a, b = CpuSet.of(left), CpuSet.of(right)
    assert (set(a | b), set(a & b), set(a - b)) == (left | right, left & right, left - right)
    assert (a <= b, len(a)) == (left <= right, len(left))


@given(st.text("0123456789-,:/ Nx$\n", max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        cpus = CpuSet.parse(text, last=7)
    except InputError:
        return
    assert set(str(cpus)) <= set("0123456789-,")


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        (" 0 - 3 , 8 ", "0-3,8"),
        ("0 1 4", "0-1,4"),
        ("3,1,2,2", "1-3"),
        ("0-6:2", "0,2,4,6"),
        ("0-9:2/4", "0-1,4-5,8-9"),
        ("6-n", "6-7"),
        ("N", "7"),
    ],
)
def test_hand_written_cpu_lists_are_parsed(written, clean):
    assert str(CpuSet.parse(written, last=7)) == clean


@pytest.mark.parametrize(
    "text",
    [
        "0-99999999999",
        "8192",
        "9" * 5000,
        "3-1",
        "-1",
        "0,,1",
        "0-3:0",
        "0-7:3/2",
        "$(id)",
        "0\n1",
        "1.5",
        "\u0663",
    ],
)
def test_malformed_cpu_lists_are_refused(text):
    with pytest.raises(InputError):
        CpuSet.parse(text)


def test_masks_have_groups_with_explicit_zeros():
    mask = "80000000,00000000,00000000,00000001,80000001,80000000"
    assert CpuSet.of([31, 32, 63, 64, 191]).as_mask() == mask

from hypothesis import given
from hypothesis import strategies as st

from nodetune.node.linux import envfile


def test_values_read_as_systemd_reads_them():
    text = '# A=no\nA = plain "kept" \r\nB="a \\"b\\" \\\nc"\nC=\'$x\ny\'\nD=one \\\ntwo\nE=\n'
    assert envfile.parse(text) == {
        "A": 'plain "kept"',
        "B": 'a "b" c',
        "C": "$x\ny",
        "D": "one two",
        "E": "",
    }


@given(st.text("ab \"'\\$`\n=#", max_size=12))
def test_any_value_stays_text_and_leaves_its_neighbours(value):
    text = envfile.assign("A=1\nB=old\nC=3", "B", value)
    assert envfile.parse(text) == {"A": "1", "B": value, "C": "3"}

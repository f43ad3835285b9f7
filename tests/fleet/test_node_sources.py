import ast
import importlib.util

from nodetune.fleet import node_sources
from nodetune.node.apply import lock
from nodetune.node.recorder.watch import watch
from nodetune.node.snapshots import live


def statements(source):
    """Each simple statement with its line, but for docstrings."""
    return [
        (node.lineno, ast.dump(node))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.stmt)
        and not hasattr(node, "body")
        and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    ]


def test_only_prose_is_dropped():
    source = '''"""Prose."""
SCRIPT = """
# kept, with a ' and a \\""" in it
"""
def f(a="#", b='"'):
    """Prose,
    on two lines."""
    return g(  # prose: it's "gone"
        """kept""", r"\\"#"
    )
'''
    short = node_sources.without_prose(source)
    assert statements(short) == statements(source)
    assert "prose" not in short.lower()


def test_our_own_modules_keep_every_statement_on_its_line():
    for name in {*node_sources.needed_by(live.__name__), *node_sources.needed_by(watch.module)}:
        if name != "pynvml":
            source = importlib.util.find_spec(name).loader.get_source(name)
            assert statements(node_sources.without_prose(source)) == statements(source), name


def test_taking_the_lock_sends_no_reader_of_pods():
    assert [name for name in node_sources.needed_by(lock.__name__) if ".pods" in name] == []

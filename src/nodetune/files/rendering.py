"""Renders the files in `templates/`."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from nodetune.model import paths

if TYPE_CHECKING:
    import jinja2


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.j2").render(paths=paths, **values)


@cache
def _environment() -> jinja2.Environment:
    # Imported late: a snapshot imports the platforms on nodes that have no libraries or templates.
    import jinja2

    from nodetune.files.resources import template_source

    return jinja2.Environment(
        loader=jinja2.FunctionLoader(template_source),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )

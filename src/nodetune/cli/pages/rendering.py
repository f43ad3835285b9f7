"""Templates for pages and charts. Every value is escaped."""

import jinja2

from nodetune.cli.terminal import printable


def render(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nodetune.cli", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return printable(environment.get_template(name).render(values)) + "\n"

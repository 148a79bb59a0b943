"""The pages' templates."""

from functools import cache

import jinja2


@cache
def template(name: str) -> jinja2.Template:
    """One that escapes every value that it is given."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("defend.reporting", "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)

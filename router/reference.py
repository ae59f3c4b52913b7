"""The field table as OpenAPI schemas, as the page at `/docs`, and as Markdown."""

import re
from collections.abc import Iterator, Sequence
from html import escape

import msgspec

from router.contract.field import Field
from router.dialects import ROUTES
from router.dialects.route import Json

COLUMNS = ("Field", "Routes", "Value", "Meaning")
TITLES = {
    "honoured": "Honoured fields",
    "refused": "Refused fields: a 400 when they ask for something",
    "inert": "Inert fields: accepted, and they cannot change an answer",
}
PAGE = """<!doctype html><meta charset="utf-8"><title>Baton API</title>
<style>:root{color-scheme:light dark}body{font:15px/1.45 system-ui;max-width:75em;margin:2em auto}
td,th{padding:.3em .8em;text-align:left;vertical-align:top;border-top:1px solid #8884}</style>
<h1>Baton API</h1><p>The schemas are in <a href="openapi.json">openapi.json</a>.</p>"""


def openapi() -> tuple[Json, Json]:
    """The POST routes' entries in `paths`, and the named schemas that they refer to."""
    bodies, components = _request_schemas()
    responses = {
        "200": {
            "description": "The answer.",
            "content": {"application/json": {"schema": {}}, "text/event-stream": {}},
        },
        "default": {"description": "An error that names its cause."},
    }
    paths = {}
    for route in ROUTES:
        content = {"application/json": {"schema": bodies[route.path], "example": route.example}}
        operation = {
            "summary": route.summary,
            "operationId": route.__name__,
            "requestBody": {"required": True, "content": content},
            "responses": responses,
        }
        paths[route.path] = {"post": operation}
    return paths, components


def _request_schemas() -> tuple[Json, Json]:
    rows = [(route.path, row) for route in ROUTES for row in route.fields]
    schemas, components = msgspec.json.schema_components(
        [row.type for _, row in rows], ref_template="#/components/schemas/{name}"
    )
    bodies: Json = {}
    for (path, row), schema in zip(rows, schemas, strict=True):
        body = holder = bodies.setdefault(path, {"type": "object", "properties": {}})
        *parents, name = row.name.split(".")
        for parent in parents:
            empty = {"type": ["object", "null"], "properties": {}}
            holder = holder["properties"].setdefault(parent, empty)
        if row.always_refused:
            schema = {"enum": [*row.harmless, None]}
        elif row.required:
            body.setdefault("required", []).append(name)
        elif schema:
            schema = {"anyOf": [schema, {"type": "null"}]}
        holder["properties"][name] = schema | {"description": row.about, "x-status": row.status}
    return bodies, components


def _value(row: Field) -> str:
    if row.always_refused:
        allowed = (f"`{msgspec.json.encode(value).decode()}`" for value in (None, *row.harmless))
        return " or ".join(allowed)
    return row.shape + (", required" if row.required else "")


def _tables() -> Iterator[tuple[str, Sequence[str], list[Sequence[str]]]]:
    yield "Routes", ("Route", "Purpose"), [(f"`POST {r.path}`", r.summary) for r in ROUTES]
    for status, title in TITLES.items():
        routes: dict[tuple[str, str, str], list[str]] = {}
        for route in ROUTES:
            short = route.path.removeprefix("/v1")[1:].removesuffix("/completions")
            for row in (row for row in route.fields if row.status == status):
                routes.setdefault((row.name, _value(row), row.about), []).append(short)
        rows = sorted((f"`{k[0]}`", ", ".join(on), k[1], k[2]) for k, on in routes.items())
        yield title, COLUMNS, list(rows)


def markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (columns, ["---"] * len(columns), *rows))


def markdown() -> str:
    sections = (f"## {title}\n\n{markdown_table(head, rows)}" for title, head, rows in _tables())
    return "\n".join(sections)


def html() -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        marked = (re.sub("`(.*?)`", r"<code>\1</code>", escape(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in marked) + "</tr>\n"

    page = PAGE
    for title, columns, rows in _tables():
        body = "".join(line(row, "td") for row in rows)
        page += f"<h2>{title}</h2><table>{line(columns, 'th')}{body}</table>"
    return page

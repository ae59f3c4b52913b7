"""The FastAPI application: every route, over the pools that a deployment fills."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from fastapi.responses import FileResponse, HTMLResponse
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from protocol.errors import shown
from protocol.settings import ServerSettings
from router import reference
from router.dialects import ROUTES
from router.dialects.route import Route, find_pool
from router.errors import ApiError
from router.exchange import Exchange
from router.gate import Gate
from router.metrics import Metrics
from router.pool.pool import Pool

CONSOLE = {
    f"/console/{path.name}": path for path in Path(__file__).with_name("console").glob("*.*")
}
CONSOLE_POLICY = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
EXPOSED = ["x-request-id", "x-baton-seed", "x-baton-ignored", "retry-after"]


def create_app(
    pools: Sequence[Pool], server: ServerSettings, metrics: Metrics, version: str
) -> ASGIApp:
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    by_name = {name: pool for pool in pools for name in pool.settings.names}
    for route in ROUTES:
        endpoint = Endpoint(route, by_name, server.max_body_bytes)
        app.router.routes.append(routing.Route(route.path, endpoint, methods=["POST"]))
    _add_models(app, by_name)
    _add_operations(app, pools, metrics, version)
    _add_pages(app, version)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        raise ApiError(
            error.status_code, f"No route for {request.method} {shown(request.url.path)}."
        )

    public = {"/health", "/", *CONSOLE, *(["/metrics"] if server.public_metrics else [])}
    app.add_middleware(Gate, server, metrics, public)
    if server.allowed_origins:
        app.add_middleware(
            CORSMiddleware, server.allowed_origins, ["GET", "POST"], ["*"], expose_headers=EXPOSED
        )

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        """Each layer wraps `send` to watch for the headers. Tokens need pass none of them."""
        scope["state"]["bare_send"] = send
        await app(scope, receive, send)

    return outermost


@dataclass
class Endpoint:
    """A POST route as plain ASGI, since FastAPI has no part in its body or its answer."""

    route: type[Route]
    pools: dict[str, Pool]
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["state"]["exchange"]
        request = await self.route.read(exchange, self.pools, self.max_body_bytes)
        await exchange.while_connected(request.respond())


def _add_models(app: FastAPI, pools: dict[str, Pool]) -> None:
    created = int(time.time())

    @app.get("/v1/models", summary="The served models.")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in pools]}

    @app.get("/v1/models/{name:path}", summary="One served model.")
    async def model(name: str) -> dict[str, Any]:
        length = find_pool(pools, name).max_model_len or None
        card = {"id": name, "object": "model", "created": created, "owned_by": "baton"}
        return card | {"max_model_len": length}


def _add_operations(app: FastAPI, pools: Sequence[Pool], metrics: Metrics, version: str) -> None:
    @app.get("/health", summary="200 only when requests can be served.")
    async def health() -> dict[str, str]:
        if troubles := [f"{pool.name}: {why}" for pool in pools if (why := pool.trouble())]:
            raise ApiError(503, " ".join(troubles))
        return {"status": "ok"}

    @app.get("/status", summary="Every actor, with its state and load.")
    async def status() -> dict[str, list[dict[str, Any]]]:
        members = [{"model": pool.name} | m.status() for pool in pools for m in pool.members]
        return {
            "workers": [member for member in members if "role" in member],
            "postprocess": [member for member in members if "role" not in member],
        }

    @app.get("/metrics", summary="Prometheus metrics.", response_class=Response)
    async def scrape() -> Response:
        content = prometheus_client.generate_latest(metrics.registry)
        return Response(content, media_type="text/plain; version=0.0.4")

    @app.get("/version", summary="Baton's version.")
    async def about() -> dict[str, str]:
        return {"version": version}


def _add_pages(app: FastAPI, version: str) -> None:
    @app.get("/", include_in_schema=False)
    @app.get("/console/{name}", include_in_schema=False)
    async def console(name: str = "index.html") -> Response:
        if (path := CONSOLE.get(f"/console/{name}")) is None:
            raise HTTPException(404)
        return FileResponse(path, headers={"content-security-policy": CONSOLE_POLICY})

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return HTMLResponse(reference.html())

    @cache
    def openapi() -> dict[str, Any]:
        document = get_openapi(title="Baton", version=version, routes=app.routes)
        paths, components = reference.openapi()
        document["paths"] = paths | document["paths"]
        document.setdefault("components", {}).setdefault("schemas", {}).update(components)
        return document

    app.openapi = openapi  # type: ignore[method-assign]

"""What every request passes first and last: the access checks, any error, and its log line."""

import hmac
import logging
import time
from collections.abc import Collection
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from protocol.settings import ServerSettings
from router.dialects import ROUTES
from router.dialects.route import Route
from router.errors import ApiError, as_api_error
from router.exchange import CLIENT_LEFT, Exchange
from router.metrics import Metrics

log = logging.getLogger("baton.requests")


class Gate:
    """Pure ASGI: Starlette's HTTP middleware would hide disconnects."""

    def __init__(
        self, app: ASGIApp, server: ServerSettings, metrics: Metrics, public: Collection[str]
    ) -> None:
        self._app, self._server, self._metrics, self._public = app, server, metrics, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["state"]["exchange"] = Exchange(scope, receive, send)
        try:
            self._check_access(exchange)
            await self._app(scope, receive, exchange.send)
        except Exception as cause:
            error = as_api_error(cause, exchange.request_id)
            if not exchange.status:
                route = next((route for route in ROUTES if route.path == exchange.path), Route)
                await exchange.send_error(error.status, route.error_body(error))
            status = error.status
        else:
            status = exchange.status if exchange.complete else CLIENT_LEFT
        self._record(exchange, status)

    def _check_access(self, exchange: Exchange) -> None:
        # A browser sends a simple cross-origin POST without asking first, so CORS headers alone
        # would not keep another site's page from using a server on this machine.
        headers, allowed = exchange.headers, self._server.allowed_origins
        origin = headers.get("origin")
        own = origin is None or origin.partition("://")[2] == headers.get("host")
        if not (own or origin in allowed or "*" in allowed):
            raise ApiError(403, "This origin is not in the server's allowed_origins.")
        if self._server.api_key and exchange.path not in self._public:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            bearer = token.strip() if scheme.lower() == "bearer" else ""
            matches = [
                hmac.compare_digest(text.encode("latin-1"), key.encode())
                for text in (bearer, headers.get("x-api-key", ""))
                for key in self._server.api_key
            ]
            if not any(matches):
                raise ApiError(401, "Send a valid key as `Authorization: Bearer` or `x-api-key`.")

    def _record(self, exchange: Exchange, status: int) -> None:
        if status >= 400 and status != CLIENT_LEFT and exchange.path != "/health":
            self._metrics.rejections.labels(str(status)).inc()
        seconds = time.monotonic() - exchange.started
        line = f"{exchange.method} {quote(exchange.path[:200])} {status} {seconds:.3f}s"
        facts = {"id": exchange.request_id} | exchange.logged
        line += "".join(f" {key}={value}" for key, value in facts.items())
        # Probes, scrapes and the console poll all day.
        polled = exchange.path in ("/health", "/metrics", "/status") and status != 401
        log.log(logging.DEBUG if polled else logging.INFO, line)

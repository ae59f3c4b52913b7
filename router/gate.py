"""What every request passes first and last: its id, the access checks, and its log line."""

import hmac
import logging
import re
import secrets
import time
from collections.abc import Collection
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from protocol.settings import ServerSettings
from router.contract.limits import REQUEST_ID_PATTERN
from router.dialects import ROUTES
from router.errors import ApiError, internal_error
from router.exchange import Route, error_response
from router.metrics import Metrics

log = logging.getLogger("baton.requests")
REQUEST_ID = re.compile(REQUEST_ID_PATTERN)


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Send an error in the shape of the route that was asked for."""
    route = next((route for route in ROUTES if route.path == scope["path"]), Route)
    await error_response(error, route.error_body(error))(scope, receive, send)


class Gate:
    """Pure ASGI: Starlette's HTTP middleware would hide disconnects."""

    def __init__(
        self, app: ASGIApp, server: ServerSettings, metrics: Metrics, public: Collection[str]
    ) -> None:
        self._app, self._server, self._metrics, self._public = app, server, metrics, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, state, started = Headers(scope=scope), scope["state"], time.monotonic()
        given = headers.get("x-request-id", "")
        state["request_id"] = given if REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        state["logged"] = {}

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
                message["headers"].append((b"x-request-id", state["request_id"].encode()))
            elif not message.get("more_body"):
                state["complete"] = True
            await send(message)

        try:
            self._check_access(scope, headers)
            await self._app(scope, receive, send_marked)
        except ApiError as error:
            await refuse(error, scope, receive, send_marked)
        except Exception:
            failure = internal_error(state["request_id"])
            if "status" not in state:
                await refuse(failure, scope, receive, send_marked)
        self._record(scope, time.monotonic() - started)

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        # A browser sends a simple cross-origin POST without asking first, so CORS headers alone
        # would not keep another site's page from using a server on this machine.
        origin, allowed = headers.get("origin"), self._server.allowed_origins
        own = origin is None or origin.partition("://")[2] == headers.get("host")
        if not (own or origin in allowed or "*" in allowed):
            raise ApiError(403, "This origin is not in the server's allowed_origins.")
        if self._server.api_key and scope["path"] not in self._public:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
            matches = [
                hmac.compare_digest(text.encode("latin-1"), key.encode())
                for text in offered
                for key in self._server.api_key
            ]
            if not any(matches):
                raise ApiError(401, "Send a valid key as `Authorization: Bearer` or `x-api-key`.")

    def _record(self, scope: Scope, seconds: float) -> None:
        state = scope["state"]
        status = state.get("failure") or (state["status"] if "complete" in state else 499)
        if status >= 400 and status != 499 and scope["path"] != "/health":
            self._metrics.rejections.labels(str(status)).inc()
        line = f"{scope['method']} {quote(scope['path'][:200])} {status} {seconds:.3f}s"
        facts = {"id": state["request_id"]} | state["logged"]
        line += "".join(f" {key}={value}" for key, value in facts.items())
        # Probes, scrapes and the console poll all day.
        polled = scope["path"] in ("/health", "/metrics", "/status") and status != 401
        log.log(logging.DEBUG if polled else logging.INFO, line)

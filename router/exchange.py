"""One POST, from its body to the last byte of its answer. A disconnect cancels it at any point."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any, ClassVar
from urllib.parse import quote

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from protocol.errors import Problem, shown
from protocol.messages import Prepare, Prepared
from router.contract.field import Field, Served, Values
from router.contract.validation import Checked, check_logprob_volume, decode_body, validate
from router.errors import ApiError
from router.pool.pool import Pool

log = logging.getLogger("baton")
LARGE_BODY = 2**16  # bytes; such a body is checked on a thread, so that streams go on
MAX_IGNORED_NAMES, MAX_LOGGED_NAMES = 32, 1000
_logged: set[str] = set()


class Route(ABC):
    """A POST route: its rows of the field table, and what it does with a checked request."""

    path: ClassVar[str]
    summary: ClassVar[str]
    fields: ClassVar[tuple[Field, ...]]
    example: ClassVar[dict[str, Any]]
    defaults: ClassVar[Values] = {}

    def __init__(self, exchange: "Exchange") -> None:
        self.exchange, self.pool, self.checked = exchange, exchange.pool, exchange.checked

    @staticmethod
    def error_body(error: ApiError) -> dict[str, Any]:
        return error.body()

    @abstractmethod
    async def respond(self) -> None: ...

    async def prepare(self, count_only: bool = False) -> Prepared:
        """Have postprocess check the valid remainder, then raise every problem at once."""
        checked, length = self.checked, self.pool.max_model_len
        size, strings = self.pool.vocab_size, checked.options.return_token_strs
        prepared: Prepared = await self.pool.call(
            lambda call: Prepare(call, checked.request, length, size, count_only, strings)
        )
        for problem in prepared.problems:
            checked.add(problem)
        check_logprob_volume(checked, prepared.prompts, length)
        checked.raise_problems()
        checked.ignored += [checked.sources.get(name, name) for name in prepared.ignored]
        return prepared


def find_pool(pools: Mapping[str, Pool], name: Any) -> Pool:
    if isinstance(name, str) and name in pools:
        return pools[name]
    if not (name and isinstance(name, str)) and len(set(pools.values())) == 1:
        return next(iter(pools.values()))
    problem = Problem("model", f"must be one of {', '.join(pools)}; got {shown(name)}")
    raise ApiError.invalid([problem], 404 if isinstance(name, str) else 400)


def error_response(error: ApiError, body: dict[str, Any]) -> Response:
    headers = {"retry-after": "1"} if error.status in (429, 503) else {}
    headers |= {"www-authenticate": "Bearer"} if error.status == 401 else {}
    return Response(msgspec.json.encode(body), error.status, headers, "application/json")


class Exchange(Response):
    """A response that does its own reading and writing, for the sake of disconnects and speed."""

    pool: Pool
    checked: Checked
    model: str

    def __init__(self, route: type[Route], pools: Mapping[str, Pool], max_body_bytes: int) -> None:
        super().__init__()
        self._route, self._pools, self._max_body_bytes = route, pools, max_body_bytes
        self.started = time.monotonic()
        self.extra_headers: dict[str, str] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.state, self._send = scope["state"], send
        self._bare_send: Send = self.state["bare_send"]
        self.logged = self.state["logged"]  # for the log line; never the client's text
        try:
            if (data := await self._read_body(scope, receive)) is None:
                return
            work, gone = asyncio.create_task(self._respond(data)), asyncio.ensure_future(receive())
            del data
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            finally:
                gone.cancel()
                work.cancel()
                await asyncio.wait([work])
            if not work.cancelled():
                work.result()
        except ApiError as error:
            await error_response(error, self._route.error_body(error))(scope, receive, send)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytearray | None:
        declared, data = int(dict(scope["headers"]).get(b"content-length", 0)), bytearray()
        while max(declared, len(data)) <= self._max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            data += message.get("body", b"")
            if not message.get("more_body") and len(data) <= self._max_body_bytes:
                return data
        raise ApiError(413, f"The body is larger than max_body_bytes, {self._max_body_bytes}.")

    async def _respond(self, data: bytearray) -> None:
        async def compute(function: Any, *arguments: Any) -> Any:
            large = len(data) > LARGE_BODY
            return await asyncio.to_thread(function, *arguments) if large else function(*arguments)

        body = await compute(decode_body, data)
        self.pool = find_pool(self._pools, name := body.get("model"))
        self.model = self.logged["model"] = name if name in [*self._pools] else self.pool.name
        served: Served = await self.pool.served()
        self.checked = await compute(
            validate, body, self._route.fields, served, self._route.defaults
        )
        del body, data[:]
        self.state["request_id"] = self.checked.options.request_id or self.state["request_id"]
        await self._route(self).respond()

    async def send_headers(self, content_type: str, length: int | None = None) -> None:
        headers = {"content-type": content_type, **self.extra_headers}
        headers |= (
            {"cache-control": "no-cache"} if length is None else {"content-length": str(length)}
        )
        if ignored := self._name_ignored():
            headers["x-baton-ignored"] = ignored
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    def send_part(self, data: bytes) -> Awaitable[None]:
        return self._bare_send({"type": "http.response.body", "body": data, "more_body": True})

    async def send_last(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data})

    async def send_json(self, content: Any) -> None:
        data = msgspec.json.encode(content)
        await self.send_headers("application/json", len(data))
        await self.send_last(data)

    def _name_ignored(self) -> str:
        """Keys are the client's text, so they are percent-encoded and cut short."""
        unique = list(dict.fromkeys(self.checked.ignored))
        names = [quote(name[:80], safe="[]$")[:120] for name in unique[:MAX_IGNORED_NAMES]]
        for name in set(names) - _logged:
            if len(_logged) < MAX_LOGGED_NAMES:
                _logged.add(name)
                log.warning("A request's %s is ignored. This is logged once.", name)
        more = [f"and {len(unique) - len(names)} more"] if len(unique) > len(names) else []
        return ", ".join(names + more)

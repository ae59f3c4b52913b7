"""One HTTP request on ASGI's terms: its id, its body, its answer, and what is logged of it."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Coroutine
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from router.contract.limits import REQUEST_ID_PATTERN
from router.errors import ApiError

REQUEST_ID = re.compile(REQUEST_ID_PATTERN)
CLIENT_LEFT = 499  # a status for the log alone


class Exchange:
    """POST routes read and write through this, for the sake of disconnects and speed."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method, self.path, self.headers = scope["method"], scope["path"], Headers(scope=scope)
        self._receive, self._send = receive, send
        self._bare_send: Send = scope["state"]["bare_send"]
        given = self.headers.get("x-request-id", "")
        self.request_id = given if REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        self.started = time.monotonic()
        self.answer_headers: dict[str, str] = {}  # an error does not get these
        self.status = 0  # once the headers are out; a later failure replaces it
        self.complete = False
        self.logged: dict[str, object] = {}  # for the log line; never the client's text

    async def read_body(self, limit: int) -> bytearray:
        declared, data, more = int(self.headers.get("content-length", 0)), bytearray(), True
        while max(declared, len(data)) <= limit:
            if not more:
                return data
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ApiError(CLIENT_LEFT, "The client left before its body ended.")
            data += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"The body is larger than max_body_bytes, {limit}.")

    async def while_connected(self, answering: Coroutine[Any, Any, None]) -> None:
        """Run `answering`, and cancel it if the client leaves. The body must have been read."""
        work, gone = asyncio.create_task(answering), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            if work.cancel():
                await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"].append((b"x-request-id", self.request_id.encode()))
        elif not message.get("more_body"):
            self.complete = True
        await self._send(message)

    async def send_json(self, content: Any) -> None:
        await self._send_whole(200, self.answer_headers, content)

    async def send_error(self, status: int, content: Any) -> None:
        headers = {"retry-after": "1"} if status in (429, 503) else {}
        headers |= {"www-authenticate": "Bearer"} if status == 401 else {}
        await self._send_whole(status, headers, content)

    async def open_stream(self) -> None:
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        await self._send_headers(200, headers | self.answer_headers)

    def send_part(self, data: bytes) -> Awaitable[None]:
        return self._bare_send({"type": "http.response.body", "body": data, "more_body": True})

    async def send_last(self, data: bytes) -> None:
        await self.send({"type": "http.response.body", "body": data})

    async def _send_whole(self, status: int, headers: dict[str, str], content: Any) -> None:
        data = msgspec.json.encode(content)
        kind = {"content-type": "application/json", "content-length": str(len(data))}
        await self._send_headers(status, kind | headers)
        await self.send_last(data)

    async def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": raw})

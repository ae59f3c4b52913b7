"""What every POST route shares: from its body to a request that is known to be good."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self
from urllib.parse import quote

from protocol.errors import Problem, shown
from protocol.messages import Prepare, Prepared
from router.contract.body import decode_body
from router.contract.field import Field, Values
from router.contract.validation import Checked, check_logprob_volume, validate
from router.errors import ApiError
from router.exchange import Exchange
from router.pool.pool import Pool

Json = dict[str, Any]

log = logging.getLogger("baton")
LARGE_BODY = 2**16  # bytes; such a body is checked on a thread, so that streams go on
MAX_IGNORED_NAMES, MAX_LOGGED_NAMES = 32, 1000
_logged: set[str] = set()


@dataclass
class Route(ABC):
    """The class holds a route's rows of the field table. An instance answers one request."""

    path: ClassVar[str]
    summary: ClassVar[str]
    fields: ClassVar[tuple[Field, ...]]
    example: ClassVar[Json]
    defaults: ClassVar[Values] = {}

    exchange: Exchange
    pool: Pool
    model: str  # by the name that the client used
    checked: Checked

    def __post_init__(self) -> None:
        self.params, self.options = self.checked.request.params, self.checked.options

    @classmethod
    async def read(cls, exchange: Exchange, pools: Mapping[str, Pool], max_bytes: int) -> Self:
        data = await exchange.read_body(max_bytes)

        async def compute(function: Callable[..., Any], *arguments: Any) -> Any:
            large = len(data) > LARGE_BODY
            return await asyncio.to_thread(function, *arguments) if large else function(*arguments)

        body, overwritten = await compute(decode_body, data)
        pool = find_pool(pools, name := body.get("model"))
        model = exchange.logged["model"] = name if name in pool.settings.names else pool.name
        checked = await compute(validate, body, cls.fields, await pool.served(), cls.defaults)
        checked.ignored += overwritten
        exchange.request_id = checked.options.request_id or exchange.request_id
        return cls(exchange, pool, model, checked)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()

    @abstractmethod
    async def respond(self) -> None: ...

    async def prepare(self, count_only: bool = False) -> Prepared:
        """Have postprocess check the valid remainder."""
        checked, length = self.checked, self.pool.max_model_len
        size, strings = self.pool.vocab_size, self.options.return_token_strs
        prepared: Prepared = await self.pool.call(
            lambda call: Prepare(call, checked.request, length, size, count_only, strings)
        )
        checked.add(*prepared.problems)
        check_logprob_volume(checked, prepared.prompts, length)
        checked.ignored += [checked.sources.get(name, name) for name in prepared.ignored]
        self.finish_checks()
        return prepared

    def finish_checks(self) -> None:
        """Raise every problem at once. With none, the answer will name what is ignored."""
        self.checked.raise_problems()
        if self.checked.ignored:
            self.exchange.answer_headers["x-baton-ignored"] = _name_ignored(self.checked.ignored)


def find_pool(pools: Mapping[str, Pool], name: Any) -> Pool:
    if isinstance(name, str) and name in pools:
        return pools[name]
    if not (name and isinstance(name, str)) and len(set(pools.values())) == 1:
        return next(iter(pools.values()))
    problem = Problem("model", f"must be one of {', '.join(pools)}; got {shown(name)}")
    raise ApiError.invalid([problem], 404 if isinstance(name, str) else 400)


def _name_ignored(ignored: list[str]) -> str:
    """Keys are the client's text, so they are percent-encoded and cut short."""
    unique = list(dict.fromkeys(ignored))
    names = [quote(name[:80], safe="[]$")[:120] for name in unique[:MAX_IGNORED_NAMES]]
    for name in set(names) - _logged:
        if len(_logged) < MAX_LOGGED_NAMES:
            _logged.add(name)
            log.warning("A request's %s is ignored. This is logged once.", name)
    more = [f"and {len(unique) - len(names)} more"] if len(unique) > len(names) else []
    return ", ".join(names + more)

"""The one error that a client can get, before or after the response headers."""

import logging
from collections.abc import Sequence
from typing import Any

from protocol.errors import Problem

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, details: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details
        self.type = TYPES.get(status, "invalid_request_error")

    @classmethod
    def invalid(cls, problems: Sequence[Problem], status: int = 400) -> "ApiError":
        lines = (f"{problem.param}: {problem.message}" for problem in problems)
        return cls(status, "\n".join(lines), problems)

    def body(self) -> dict[str, Any]:
        param = self.details[0].param if self.details else None
        error = {"message": self.message, "type": self.type, "param": param, "code": self.status}
        return {"error": error | {"details": self.details} if self.details else error}


def as_api_error(cause: Exception, request_id: str) -> ApiError:
    """Any other exception is logged, and the client learns only where to look."""
    if isinstance(cause, ApiError):
        return cause
    logging.getLogger("baton").error("Request %s failed.", request_id, exc_info=cause)
    return ApiError(500, f"Internal error: see request {request_id} in the server's log.")

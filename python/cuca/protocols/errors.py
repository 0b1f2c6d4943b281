"""An error with an HTTP status, in the shape of each API."""

from __future__ import annotations

import logging
from typing import Any

import pydantic

from cuca import errors

log = logging.getLogger("cuca.server")

OLLAMA_PREFIX = "/api/"  # of its routes

_STATUSES: tuple[tuple[type[Exception], int, str | None], ...] = (
    (errors.ContextLengthError, 400, "context_length_exceeded"),
    (errors.ConfigError, 400, None),
    (errors.TemplateError, 400, None),
    (errors.BusyError, 429, "rate_limit_exceeded"),
    (errors.ClosedError, 503, None),
    (errors.CucaError, 500, None),
)
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


_LONGEST = 600  # characters of a message, which may quote the request


def _short(text: str) -> str:
    """Keeps both ends, since the cause often follows what is quoted."""
    half = _LONGEST // 2
    return text if len(text) <= _LONGEST else f"{text[: half - 5]} ... {text[-half:]}"


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        whole: bool = False,
    ) -> None:
        """A long message is shortened, unless it is to stay `whole`."""
        super().__init__(message if whole else _short(message))
        self.status, self.code, self.param = status, code, param and _short(param)

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, pydantic.ValidationError):
            return _invalid(error)
        for kind, status, code in _STATUSES:
            if isinstance(error, kind):
                return cls(str(error), status, code)
        log.error("a request failed", exc_info=error)
        return cls(f"internal error: {type(error).__name__}", 500)

    def detached(self) -> ApiError:
        """Drops its tracebacks. Their frames hold the request in a cycle, which would keep its
        memory until the next full collection."""
        error: BaseException | None = self
        while error is not None:
            error.__traceback__, error = None, error.__context__
        return self

    def body(self, route: str) -> dict[str, Any]:
        if route.startswith(OLLAMA_PREFIX):
            return {"error": str(self)}
        if "/v1/messages" in route:
            other = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = _ANTHROPIC_TYPES.get(self.status, other)
            # Agents shorten their history when they read these words.
            lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
            return {"type": "error", "error": {"type": kind, "message": f"{lead}{self}"}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def _invalid(error: pydantic.ValidationError) -> ApiError:
    # Of the ways in which a union failed, the one that got furthest says the most.
    problem = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))
    steps = [str(step) for step in problem["loc"] if "[" not in str(step) and step != "str"]
    param = ".".join(step for step in steps if not step[:1].isupper()) or ".".join(steps)
    return ApiError(f"`{param}`: {problem['msg']}", 400, None, param)

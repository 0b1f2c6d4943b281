"""Reads a batch file, in any of the ways that editors and shells save one."""

from __future__ import annotations

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cuca import ConfigError
from cuca.batch.settings import Settings
from cuca.protocols import ROUTES, ApiError, parse_body
from cuca.protocols.wire import Json

_PADDING = " \t\n\ufeff\xa0\u200b\x1a\x00"  # joined files have marks inside; DOS ends on ^Z
_UNREADABLE = "cuca.unreadable"
codecs.register_error(_UNREADABLE, lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(frozen=True)
class Row:
    line: int
    id: str  # a digest of all that decides the answer, by which a later run knows the row
    id_of_0_1: str
    custom_id: str | None
    route: str
    body: Json
    problem: ApiError | None


def read_rows(path: Path, settings: Settings) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise ConfigError(
            f"{path} is not a file; a job reads its input twice, so a pipe will not do"
        )
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        first = True
        for number, line in enumerate(io.TextIOWrapper(file, encoding, _UNREADABLE), 1):
            if text := line.strip(_PADDING):
                if first and (text == "{" or text.startswith("[")):
                    raise ConfigError(f"{path} must have one whole JSON object on each line")
                first = False
                yield _row(number, text, settings)


def check_has_valid_row(path: Path) -> None:
    """It reads only up to the first one, so it can go before slow work."""
    first = None
    for row in read_rows(path, Settings()):
        if not row.problem:
            return
        first = first or row
    if first is None:
        raise ConfigError(f"{path} has no rows")
    raise ConfigError(
        f"{path} has no valid row (line {first.line}: {first.problem}). A row is one line such as "
        '{"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Hi"}]}}'
    )


def _row(number: int, text: str, settings: Settings) -> Row:
    body: Json = {}
    custom_id, route, problem = None, "", None
    try:
        if "\udcff" in text:
            raise ApiError("not valid Unicode; save the file as UTF-8", code="invalid_encoding")
        given = parse_body(text)
        custom_id = given.get("custom_id")
        if not isinstance(custom_id, str) or not custom_id:
            custom_id = None
            raise ApiError("`custom_id` must be a string that is not empty", param="custom_id")
        route, body = _request(given)
    except ApiError as error:
        problem = error

    def id_under(decides: str) -> str:
        identity = [custom_id, number, text] if problem else [custom_id, route, body, decides]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return f"batch_req_{digest[:32]}"

    ids = id_under(settings.text), id_under(settings.text_of_0_1)
    return Row(number, *ids, custom_id, route, body, problem)


def _request(given: Json) -> tuple[str, Json]:
    route, body = given.get("url", "/v1/chat/completions"), given.get("body")
    if str(given.get("method", "POST")).upper() != "POST":
        raise ApiError("`method` must be POST", param="method")
    if not isinstance(route, str) or route not in ROUTES:
        raise ApiError(f"`url` must be one of {', '.join(ROUTES)}", code="invalid_url", param="url")
    if not isinstance(body, dict):
        raise ApiError("`body` must be an object", param="body")
    if body.get("stream"):
        raise ApiError("a batch request cannot stream", param="stream")
    return route, body

"""Reads a batch file, in any of the ways that editors and shells save one."""

from __future__ import annotations

import codecs
import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cuca import ConfigError
from cuca.batch.settings import Settings
from cuca.protocols import ROUTES, ApiError, parse_body
from cuca.protocols.wire import Json

PADDING = " \t\n\ufeff\xa0\u200b\x1a\x00"  # joined files have marks inside; DOS ends on ^Z
UNREADABLE = "\udcff"  # in the place of bytes that are not text
_MARKING = "cuca.unreadable"
codecs.register_error(_MARKING, lambda error: (UNREADABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Row:
    line: int
    id: str  # a digest of all that decides the answer, by which a later run knows the row
    id_of_0_1: str
    custom_id: str | None
    route: str
    body: Json
    problem: ApiError | None


def row_id(identity: object) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"batch_req_{digest[:32]}"


def check_is_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ConfigError(
            f"{path} is not a file; a job reads its input twice, so a pipe will not do"
        )


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, _MARKING) as text:
            yield text


def read_rows(path: Path, settings: Settings) -> Iterator[Row]:
    check_is_file(path)
    with open_text(path) as file:
        first = True
        for number, line in enumerate(file, 1):
            if text := line.strip(PADDING):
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
        '{"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Hi"}]}}. '
        'For a table, give a prompt, as in --prompt "Translate: {column}"'
    )


def _row(number: int, text: str, settings: Settings) -> Row:
    body: Json = {}
    custom_id, route, problem = None, "", None
    try:
        if UNREADABLE in text:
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
        return row_id([custom_id, number, text] if problem else [custom_id, route, body, decides])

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

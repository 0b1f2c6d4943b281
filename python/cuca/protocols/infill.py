"""llama-server's /infill, through which editors complete code."""

from __future__ import annotations

import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from cuca import Reply
from cuca import _limits as limits
from cuca.protocols.bodies import Body, Items
from cuca.protocols.generation import Generation, timings_of
from cuca.protocols.served import Served
from cuca.protocols.wire import Frames, Json, data_frame

_LINE_START = re.compile(r"\n([ \t]*)(?=[^\s])")


class OtherFile(Body):
    path = "input_extra."
    text: str
    filename: str = "snippet"


class Infill(Generation):
    only: ClassVar = {**Generation.only, "n_cmpl": (1,)}
    aliases: ClassVar = {**Generation.aliases, "max_tokens": "n_predict"}
    lengths: ClassVar = {
        **Generation.lengths,
        "stop": limits.STOPS,
        "input_extra": limits.FILES,
        "response_fields": limits.LISTED_NAMES,
    }

    input_prefix: str
    input_suffix: str
    prompt: str = ""  # the start of the current line, which goes on from the prefix
    input_extra: Items[OtherFile] = Field(default_factory=list)
    n_predict: int | None = None
    stop: str | Items[str] | None = None
    n_indent: int = Field(0, ge=0, lt=2**31)
    t_max_predict_ms: float = -1
    response_fields: Items[str] | None = None

    def users(self) -> set[str]:
        return set()

    def read(self, served: Served) -> None:
        served.streams = True  # so that a reply can be cut as it comes
        options = self.options(
            served,
            suffix=self.input_suffix,
            files=[(file.filename, file.text) for file in self.input_extra],
            stop=self.stop or None,
            # Editors ask for no tokens to have their files cached, which takes drawing one.
            max_tokens=1 if self.n_predict == 0 else self.n_predict,
        )
        served.ask([self.input_prefix + self.prompt], options, chat=False)

    async def answer(self, served: Served) -> Json:
        *pieces, last = [piece async for piece in self._pieces(served)]
        whole = {**last, "content": "".join(piece["content"] for piece in pieces)}
        return _selected(whole, self.response_fields)

    async def frames(self, served: Served) -> Frames:
        async with aclosing(self._pieces(served)) as pieces:
            async for piece in pieces:
                yield data_frame(_selected(piece, self.response_fields if piece["stop"] else None))

    async def _pieces(self, served: Served) -> AsyncGenerator[Json, None]:
        """The text as it comes, and then the figures."""
        line, began = "", None  # `line` is the last break and what follows, while that is blank
        has_break = False
        async with aclosing(served.events()) as events:
            async for _, stream, event in events:
                if isinstance(event, Reply):
                    yield self._ending(served, event, has_break)
                    return
                began = began or time.monotonic()
                text = event.text if self.n_predict != 0 else ""
                starts = _LINE_START.finditer(line + text)
                cut = next((found.end() for found in starts if len(found[1]) < self.n_indent), None)
                text = text if cut is None else text[: cut - len(line)]
                blank = re.search(r"\n[ \t]*\Z", line + text)
                line, has_break = blank[0] if blank else "", has_break or "\n" in text
                if text:
                    yield {"index": 0, "content": text, "stop": False}
                late = 0 < self.t_max_predict_ms < 1000 * (time.monotonic() - began)
                if cut is not None or (late and "\n" in text):
                    yield self._ending(served, stream.reply, has_break)
                    return

    def _ending(self, served: Served, reply: Reply, has_break: bool) -> Json:
        usage = reply.usage if self.n_predict != 0 else replace(reply.usage, completion_tokens=0)
        ended = reply.finish_reason == "stop"
        return {
            "index": 0,
            "content": "",
            "stop": True,
            "model": served.name,
            "stop_type": "limit" if not ended else "word" if reply.stop else "eos",
            "stopping_word": reply.stop or "",
            "has_new_line": has_break,
            "truncated": False,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "timings": timings_of(usage, reply.timings),
        }


def _selected(answer: Json, paths: list[str] | None) -> Json:
    """The fields that `paths` name, as in `timings/prompt_n`, each under its whole path."""
    if not paths:
        return answer
    flat: dict[str, Any] = {f"timings/{key}": value for key, value in answer["timings"].items()}
    flat |= answer
    return {path: flat[path] for path in paths if path in flat}

"""The answer of /v1/responses, built from a reply's events as the API's own events tell it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from cuca import Reply, Text, TextToken, Thinking, ToolCall, ToolCallDelta
from cuca.chat import Event
from cuca.protocols import logprobs
from cuca.protocols.served import Served
from cuca.protocols.tools import Tools, arguments_text, custom_input
from cuca.protocols.wire import Json, Lazy, new_id

Changes: TypeAlias = Iterator[tuple[str, Json]]  # each an event's type, after `response.`
TokensFrom: TypeAlias = Callable[[int], Sequence[TextToken]]

# For each type of item: the start of its id, and the name of the events that fill it.
_ITEMS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
    "tool_search_call": ("ts_", ""),
}
_CALLS = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}


class Response:
    def __init__(self, served: Served, tools: Tools, top: int | None, settings: Json) -> None:
        """`settings` are the request's fields that the API repeats."""
        self._tokenizer, self._tools, self._top = served.model.tokenizer, tools, top
        self._begun = False
        self._item: Json = {}  # the open one
        self._kind: object = None  # of its events: Text, Thinking or a call's id
        self._pieces: list[str] = []
        self._tokens: list[TextToken] = []  # of its text, if log-probabilities are wanted
        self._tokens_sent = 0  # in all items
        self.whole: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **settings,
            "metadata": {},
            "store": False,
        }

    def fill(self, reply: Reply) -> None:
        """From a finished reply, in place of its events."""
        events: list[Event | Reply] = [
            part for part in (Thinking(reply.thinking), Text(reply.text)) if part.text
        ]
        for call in reply.tool_calls:
            text = arguments_text(call.arguments)
            events += [ToolCallDelta(call.index, call.id, call.name, text), call]
        for event in (*events, reply):
            list(self.take(event, lambda start: (reply.text_tokens or [])[start:]))

    def take(self, event: Event | Reply, tokens_from: TokensFrom) -> Changes:
        if not self._begun:
            self._begun = True
            yield "created", {"response": self.whole}
            yield "in_progress", {"response": self.whole}
        if isinstance(event, ToolCall):
            yield from self._close(tokens_from, call=event)
        elif isinstance(event, Reply):
            cut = event.finish_reason == "length"
            yield from self._close(tokens_from, cut)
            status = "incomplete" if cut else "completed"
            details = {"reason": "max_output_tokens"} if cut else None
            self.whole.update(status=status, incomplete_details=details, usage=_usage(event))
            yield status, {"response": self.whole}
        else:
            kind = event.id if isinstance(event, ToolCallDelta) else type(event)
            if kind != self._kind:
                yield from self._close(lambda _: ())
                self._kind = kind
                yield from self._open(event)
            self._pieces.append(event.arguments if isinstance(event, ToolCallDelta) else event.text)
            fields = {**self._place(), "delta": self._pieces[-1]}
            if kind is Text:
                fields["logprobs"] = self._logprobs(self._new_tokens(tokens_from))
            if self._item["type"] in ("message", "reasoning", "function_call"):
                yield f"{self._name()}.delta", fields

    def _new_tokens(self, tokens_from: TokensFrom) -> Sequence[TextToken]:
        tokens = () if self._top is None else tokens_from(self._tokens_sent)
        self._tokens += tokens
        self._tokens_sent += len(tokens)
        return tokens

    def _logprobs(self, tokens: Sequence[TextToken]) -> Lazy | list[Json]:
        return logprobs.entries(self._tokenizer, self._top or 0, tokens) if tokens else []

    def _name(self) -> str:
        return _ITEMS[self._item["type"]][1]

    def _place(self) -> Json:
        place = {"item_id": self._item["id"], "output_index": len(self.whole["output"]) - 1}
        return {**place, "content_index": 0} if "content" in self._item else place

    def _part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": self._logprobs(self._tokens)}
        return {"type": self._name(), "text": text, **(more if self._kind is Text else {})}

    def _open(self, event: Text | Thinking | ToolCallDelta) -> Changes:
        item: Json
        if isinstance(event, Text):
            item = {"type": "message", "role": "assistant", "content": []}
        elif isinstance(event, Thinking):
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            kind, name, namespace = self._tools.origin(event.name)
            item = {"type": _CALLS[kind], "call_id": event.id}
            if kind == "tool_search":
                item.update(execution="client", arguments={})
            else:
                item.update({"name": name, "input" if kind == "custom" else "arguments": ""})
                item.update({"namespace": namespace} if namespace else {})
        self._item = item = {"id": new_id(_ITEMS[item["type"]][0]), **item, "status": "in_progress"}
        self.whole["output"].append(item)
        self._pieces, self._tokens = [], []
        yield "output_item.added", {"output_index": len(self.whole["output"]) - 1, "item": item}
        if "content" in item:
            yield "content_part.added", {**self._place(), "part": self._part("")}

    def _close(
        self, tokens_from: TokensFrom, cut: bool = False, call: ToolCall | None = None
    ) -> Changes:
        """A call's item is complete only if `call`, the finished call, has come."""
        if self._kind is None:
            return
        item, text, place = self._item, "".join(self._pieces), self._place()
        complete = not cut if "content" in item else call is not None
        item["status"], done = "completed" if complete else "incomplete", f"{self._name()}.done"
        if "content" in item:
            if self._kind is Text:
                self._new_tokens(tokens_from)
            item["content"] = [part := self._part(text)]
            more = {"logprobs": part["logprobs"]} if self._kind is Text else {}
            yield done, {**place, "text": text, **more}
            yield "content_part.done", {**place, "part": part}
        elif item["type"] == "function_call":
            item["arguments"] = text
            yield done, {**place, "name": item["name"], "arguments": text}
        elif item["type"] == "custom_tool_call":  # its text is inside the JSON, so it comes whole
            item["input"] = custom_input(call.arguments) if call else ""
            yield f"{self._name()}.delta", {**place, "delta": item["input"]}
            yield done, {**place, "input": item["input"]}
        elif call:
            item["arguments"] = call.arguments
        yield "output_item.done", {"output_index": place["output_index"], "item": item}
        self._kind = None


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

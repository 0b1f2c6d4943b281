"""Rearranges a conversation that a template would refuse, or render with a part left out.

Each change is made only where a made-up conversation shows that the template needs it, so any
other conversation renders as in transformers.
"""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

from cuca.chat.events import ID_LENGTH
from cuca.chat.messages import ROLES, Message
from cuca.chat.probe import ANSWER, THINKING, Probe, calling, tool
from cuca.chat.syntax.frame import Frame
from cuca.errors import ConfigError

_INSTRUCTING = ("system", "developer")
_TOOLS = [tool("f", {"a": "string"})]
_LETTERS = {role[0]: role for role in ROLES} | {"o": "tool"}


class Arranger:
    def __init__(self, probe: Probe, frame: Frame | None) -> None:
        """`frame` is None for a template without tools."""
        self._probe, self._frame = probe, frame
        self._kept: dict[str, bool] = {}

    def arranged(self, history: list[Message]) -> list[Message]:
        """The messages may be changed in place."""
        source = self._probe.source
        for index, message in enumerate(history):
            role = message["role"]
            if role not in ROLES and not any(q + role + q in source for q in "'\""):
                raise ConfigError(f"messages[{index}] has the unknown role {role[:80]!r}")
            if role == "developer" and ("developer" not in source or not self._keeps("du")):
                message["role"] = "system"
        if not self._probe.plain:
            return history
        if any("tool_calls" in message or message["role"] == "tool" for message in history):
            history = self._with_calls_kept(history)
        history = self._with_instructions_kept(self._with_questions(history))
        return self._alternating(self._with_text_kept(history))

    def write_calls(self, messages: list[Message]) -> None:
        """Puts calls into their messages' text, where the template would leave them out.

        This follows the guard's marking, since the frame's tags must become tokens.
        """
        for message in messages:
            if self._frame and "tool_calls" in message and not self._writes_calls:
                calls = [call["function"] for call in message.pop("tool_calls")]
                message["content"] += self._frame.written(calls)

    def _keeps(self, roles: str) -> bool:
        """Whether a conversation renders whole. It has a letter for each message: its role's
        first, "c" for a call, "C" for one with text beside it, or "o" for a result of no call."""
        if roles not in self._kept:
            texts = [self._rendered(roles, tools) for tools in {False, self._frame is not None}]
            self._kept[roles] = all(
                text.count(f"cuca_{i}") > (letter == "C")
                for i, letter in enumerate(roles)
                for text in texts
            )
        return self._kept[roles]

    def _rendered(self, roles: str, tools: bool, **beside_call: str) -> str:
        messages = []
        for index, letter in enumerate(roles):
            word = f"cuca_{index}"
            if letter in _LETTERS:
                link = {"tool_call_id": "cucacall0", "name": "f"} if letter == "t" else {}
                messages.append({"role": _LETTERS[letter], "content": word, **link})
            else:
                call = calling(("f", {"a": word}))
                messages.append({**call, "content": word * (letter == "C"), **beside_call})
        if roles != "uct":  # which tells whether that is needed
            self.write_calls(messages)
        return self._probe(messages, _TOOLS if tools else None)

    @property
    def _writes_calls(self) -> bool:
        return self._keeps("uct")

    def _with_calls_kept(self, history: list[Message]) -> list[Message]:
        frame = self._frame
        kept: list[Message] = []
        for message, results in _rounds(history):
            calls = message.get("tool_calls", [])
            if calls and frame is None:
                written = [_json(call["function"]) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *written]))
            ids = {
                call["id"] for call in calls if frame and (self._writes_calls or self._keeps("uat"))
            }
            if any(result.get("tool_call_id") not in ids for result in results):
                results = self._with_strays_kept(results, ids)
            if frame and frame.between is None and len(calls) > 1:
                kept += _one_call_each(message, results)
            else:
                kept += [message, *results] if message else results
        if "[TOOL_CALLS]" in self._probe.source:
            _shorten_ids(kept)
        return kept

    def _with_strays_kept(self, results: list[Message], ids: set[str]) -> list[Message]:
        """A result that answers none of the calls `ids` may have to come from the user."""
        if all(map(self._keeps, ("uao", "uo", "ou", "ucto" if ids else "uo"))):
            return results
        own = [result for result in results if result.get("tool_call_id") in ids]
        return own + [_as_question(r) for r in results if r.get("tool_call_id") not in ids]

    def _with_questions(self, history: list[Message]) -> list[Message]:
        """Adds an empty one where the template cannot begin or end a conversation without."""
        count = _opening_instructions(history)
        if count == len(history):
            begins = self._keeps("s")
        else:
            openings = ["a", "au", *(["ct", "ctu"] if self._frame else [])]
            begins = history[count]["role"] == "user" or all(map(self._keeps, openings))
        if not begins:
            history.insert(count, {"role": "user", "content": ""})
        if "tool_calls" in history[-1] and not self._keeps("uc"):
            history.append({"role": "user", "content": ""})
        return history

    def _with_instructions_kept(self, history: list[Message]) -> list[Message]:
        """A later instruction keeps its place, so that the prompt before it stays cached."""
        count = _opening_instructions(history)
        first, rest = history[:count], history[count:]
        if count > 1 and not self._keeps("".join(m["role"][0] for m in first[:3]) + "u"):
            first = [_joined(first)]
        for message in filter(_instructs, rest):
            letter = message["role"][0]
            if not all(map(self._keeps, (f"sua{letter}u", f"u{letter}", f"ua{letter}{letter}u"))):
                message["role"] = "user"
        if first and not self._keeps("su"):
            return [{**_joined(first), "role": "user"}, *rest]
        questions = [message for message in rest if message["role"] == "user"]
        # Mistral's first templates show it within the last message, and only in a user's.
        if first and questions and rest[-1]["role"] != "user" and not self._keeps("sua"):
            questions[-1]["content"] = _joined([*first, questions[-1]])["content"]
            return rest
        return first + rest

    def _with_text_kept(self, history: list[Message]) -> list[Message]:
        """Finds a place for the text and the thinking beside a call."""
        if not any("tool_calls" in message for message in history) or not self._writes_calls:
            return history
        kept: list[Message] = []
        asked = answered = False  # whether a question, or an answer, comes later
        for message in reversed(history):
            kept.append(message)
            asked |= message["role"] == "user"
            if "tool_calls" not in message:
                answered |= message["role"] == "assistant"
                continue
            if text := message["content"]:
                if not self._keeps("uCtau" if asked or answered else "uCt"):
                    kept.append({"role": "assistant", "content": text})
                    message["content"] = ""
                elif not asked and self._text_joins_thinking:
                    parts = filter(None, (message.get("reasoning_content"), text))
                    message.update(content="", reasoning_content="\n".join(parts))
            if thinking := message.get("reasoning_content"):
                message[self._thinking_key] = thinking
        return kept[::-1]

    @cached_property
    def _thinking_key(self) -> str:
        keys = ("reasoning_content", "thinking", "reasoning")
        shown = (key for key in keys if THINKING in self._rendered("uct", True, **{key: THINKING}))
        return next(shown, keys[0])

    @cached_property
    def _text_joins_thinking(self) -> bool:
        """gpt-oss takes only one of them. Gemma 4 puts the text after the call's result and ends
        the turn there, which leaves no place for the next reply."""
        key = self._thinking_key
        text = self._rendered("uct", True, **{key: THINKING, "content": ANSWER})
        misplaced = not text or text.find(ANSWER) > text.find("cuca_2")
        return misplaced and THINKING in self._rendered("uct", True, **{key: THINKING})

    def _alternating(self, history: list[Message]) -> list[Message]:
        """Joins neighbours of one role, and adds empty turns, where the template needs that."""
        kept: list[Message] = []
        last = ""  # the role of the last message that is no instruction, call or result
        for role, group in groupby(history, lambda m: "call" if "tool_calls" in m else m["role"]):
            messages, before = list(group), kept[-1]["role"] if kept else "system"
            if len(messages) > 1 and role in ("user", "assistant"):
                twice = "uu" if role == "user" else "uaau"
                messages = messages if self._keeps(twice) else [_joined(messages)]
            if role == last == "user":
                fits, filler = self._keeps("uctu" if before == "tool" else "uu"), "assistant"
            elif role == last == "assistant":
                fits, filler = self._keeps("uactau" if before == "tool" else "uaau"), "user"
            else:
                fits = (role, before) != ("call", "assistant") or self._keeps("uact")
                filler = "user"
            if not fits:  # a space, since some templates refuse an empty answer
                kept.append({"role": filler, "content": " " if filler == "assistant" else ""})
            kept += messages
            last = role if role in ("user", "assistant") else last
        return kept


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _instructs(message: Message) -> bool:
    return message["role"] in _INSTRUCTING


def _opening_instructions(history: list[Message]) -> int:
    return next((i for i, m in enumerate(history) if not _instructs(m)), len(history))


def _joined(messages: list[Message]) -> Message:
    texts = (message["content"] for message in messages)
    return {**messages[0], "content": "\n\n".join(filter(None, texts))}


def _as_question(result: Message) -> Message:
    source = f"`{result['name']}`" if result.get("name") else "the tool"
    return {"role": "user", "content": f"The result of {source}:\n{result['content']}"}


def _rounds(history: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message that is no result, with the results that follow it or answer its calls."""
    rounds: list[tuple[Message, list[Message]]] = [({}, [])]
    waiting: dict[str, list[Message]] = {}  # the results of the last turn with calls, by call
    for message in history:
        if message["role"] == "tool":
            waiting.get(message.get("tool_call_id", ""), rounds[-1][1]).append(message)
            continue
        rounds.append((message, []))
        if "tool_calls" in message:
            waiting = {call["id"]: rounds[-1][1] for call in message["tool_calls"]}
    return (each for each in rounds if any(each))


def _one_call_each(message: Message, results: list[Message]) -> Iterator[Message]:
    """Call, result, call, result. A result whose id is no call's answers the next in order."""
    answers: dict[str, deque[Message]] = {call["id"]: deque() for call in message["tool_calls"]}
    others: deque[Message] = deque()
    for result in results:
        answers.get(result.get("tool_call_id", ""), others).append(result)
    for call in message["tool_calls"]:
        yield {**message, "tool_calls": [call]}
        message = {"role": "assistant", "content": ""}
        if own := answers[call["id"]] or others:
            yield own.popleft()
    yield from (result for rest in (*answers.values(), others) for result in rest)


def _shorten_ids(messages: list[Message]) -> None:
    """To the nine letters and digits that Mistral's templates insist on."""

    def short(given: str) -> str:
        fits = len(given) == ID_LENGTH and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]

    for message in messages:
        for call in message.get("tool_calls", ()):
            call["id"] = short(call["id"])
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id", ""))

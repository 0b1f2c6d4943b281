"""Jinja as transformers sets it up, with limits on time and size: a model file is not trusted."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from cuca.chat.interrupt import checkpoint
from cuca.errors import TemplateError

MAX_SIZE = 1 << 26  # characters of a string, or items of a list
MAX_BITS = 4096  # of an integer
MAX_WIDTH = 4096  # of padding or indentation
# Processor time. Some real templates are quadratic in the number of messages.
BASE_SECONDS, SECONDS_PER_MESSAGE = 1.0, 0.01

_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "to_bytes"}
_PADDING |= {"batch", "slice", "round"}
_HUGE_FIELD = re.compile(r"%[^a-zA-Z%]*(?:\d{5}|\*)|\{[^{}]*:[^{}]*(?:\d{5}|\{)")


class _Budget:
    def __init__(self, seconds: float) -> None:
        self.deadline = time.thread_time() + seconds
        self.work = 0

    def spend(self, size: int = 0) -> None:
        if size > MAX_SIZE:
            raise SecurityError("it builds a value that is too large")
        self.work += 1 + (size >> 12)
        if self.work > 256:  # the clock is a system call, so it is read only now and then
            self.work = 0
            checkpoint()
            if time.thread_time() > self.deadline:
                raise SecurityError("it runs for too long")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _size(value: Any) -> int:
    return len(value) if isinstance(value, (str, bytes, list, tuple)) else 0


def _sized(value: Any) -> Any:
    _budget.get().spend(_size(value))
    return value


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.spend()
        yield item


def _check_call(name: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    """Refuses, before it runs, a call whose result could be far larger than its arguments."""
    values = (*arguments, *keywords.values())
    if name in _PADDING and any(type(v) is int and abs(v) > MAX_WIDTH for v in values[1:]):
        raise SecurityError(f"it passes too large a number to `{name}`")
    if name == "format" and _HUGE_FIELD.search(str(values[0])):
        raise SecurityError("it formats too wide a field")
    if name == "replace" and len(values) > 2 and all(isinstance(v, str) for v in values[:3]):
        _budget.get().spend(values[0].count(values[1]) * len(values[2]))
    if name == "join" and len(values) > 1:
        _budget.get().spend(_size(values[0]) * _size(values[1]))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its context

    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        _check_call(name, arguments[skipped:], keywords)
        return _sized(function(*arguments, **keywords))

    return limited


def _leave_when_idle(loop: nodes.For) -> None:
    """Ends a loop at the flag that makes the rest of its rounds do nothing.

    Templates written without `break` search that way, in time quadratic in the messages.
    """
    choice = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(choice, nodes.If) or loop.else_ or loop.test:
        return
    flag = choice.test.node if isinstance(choice.test, nodes.Not) else choice.test
    if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
        return
    if not isinstance(loop.target, nodes.Name) or flag.node.name in ("loop", loop.target.name):
        return
    if not choice.body:
        choice.body = [nodes.Break(lineno=choice.lineno)]
    elif not choice.elif_ and not choice.else_:
        choice.else_ = [nodes.Break(lineno=choice.lineno)]


class _OwnList(list[Any]):
    """One that the template has made itself, and so may change, as Kimi's do."""


class _Meter(NodeTransformer):
    """Charges the budget for what the sandbox has no hook for: loops, `~` and captured output."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = self._through("cuca_counted", node.iter)
        _leave_when_idle(node)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return self._through("cuca_sized", node)

    def visit_List(self, node: nodes.List) -> nodes.Node:
        self.generic_visit(node)
        return self._through("cuca_own", node)

    @staticmethod
    def _through(name: str, node: Any) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        if size > MAX_SIZE:
            raise SecurityError("its output is too large")
        kept.append(piece)
    return "".join(kept)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return own or super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        if attribute.startswith("_"):
            raise SecurityError(f"it reads the attribute `{attribute}`")
        return super().unsafe_undefined(obj, attribute)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped is not None:
            _check_call("format", (value.__self__,), {})
        return wrapped

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, (str, bytes, int)):
            _check_call(function.__name__, (owner, *arguments), keywords)
        _budget.get().spend()
        return _sized(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > MAX_BITS:
                raise SecurityError("it builds a number that is too large")
        elif operator == "*":
            items, times = (right, left) if isinstance(left, int) else (left, right)
            _budget.get().spend(_size(items) * max(times, 0) if isinstance(times, int) else 0)
        elif operator == "%":
            _check_call("format", (left,), {})
        return _sized(super().call_binop(context, operator, left, right))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """transformers' filter, with its order of arguments. Jinja's own escapes HTML and sorts."""
    value = list(value) if isinstance(value, Iterator) else value  # as `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(f"the chat template refuses the conversation: {message}")


def _environment() -> _Sandbox:
    # Without the optimizer nothing of a template runs before there is a budget.
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
    )
    filters: dict[str, Callable[..., Any]] = {**environment.filters, "tojson": _to_json}
    environment.filters = {name: _limited(name, f) for name, f in filters.items()}
    environment.filters.update(cuca_counted=_counted, cuca_sized=_sized, cuca_own=_OwnList)
    del environment.globals["lipsum"]
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout)
    )
    return environment


_ENVIRONMENT = _environment()


class Template:
    def __init__(self, source: str) -> None:
        try:
            tree = _Meter().visit(_ENVIRONMENT.parse(source))
            self._compiled = _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(
                f"the chat template does not parse: line {error.lineno}: {error.message}"
            ) from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise TemplateError(f"the chat template does not compile: {error}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        seconds = BASE_SECONDS + SECONDS_PER_MESSAGE * len(variables["messages"])
        token = _budget.set(_Budget(seconds))
        try:
            return self._compiled.render(variables)
        except TemplateError:
            raise
        except SecurityError as error:
            raise TemplateError(f"the chat template was stopped: {error}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise TemplateError(f"the chat template failed: {cause}") from error
        finally:
            _budget.reset(token)

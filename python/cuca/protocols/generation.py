"""The fields that every generating route takes, and how they become the library's options."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any, ClassVar

from cuca import Timings, Usage
from cuca import _limits as limits
from cuca.chat import Message
from cuca.config import SAMPLERS, Sampling
from cuca.protocols.bodies import Items, Request
from cuca.protocols.errors import ApiError
from cuca.protocols.served import ENDLESS, Served
from cuca.protocols.wire import Json

# Options of OpenAI, Anthropic, llama-server and vLLM that would change the answer, each with the
# values that ask for nothing. A route that declares one of them as a field honours it.
_OPTIONS_ELSEWHERE: dict[str, tuple[Any, ...]] = {
    # Samplers
    "mirostat": (0,),
    **dict.fromkeys(("top_a", "smoothing_factor", "min_tokens", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("tfs_z", "length_penalty", "best_of", "n"), (1,)),
    **dict.fromkeys(("adaptive_target", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("min_keep", "no_repeat_ngram_size"), (0, 1)),
    **dict.fromkeys(("use_beam_search", "post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "lora"), ([],)),
    # The prompt, and the form of the answer
    **dict.fromkeys(("echo", "background", "include_stop_str_in_output", "logprobs"), (False,)),
    **dict.fromkeys(("continue_final_message", "top_logprobs"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("suffix", "system", "instructions"), ("",)),
    **dict.fromkeys(("stop", "stop_sequences", "tools", "functions", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "chat_template_kwargs": ({},),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("messages", "input", "prompt", "audio", "chat_template", "moderation"), ()),
    **dict.fromkeys(("max_tokens", "max_new_tokens", "max_completion_tokens", "num_predict"), ()),
    **dict.fromkeys(("max_output_tokens", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "output_config", "output_format", "schema"), ()),
    **dict.fromkeys(("reasoning", "reasoning_effort", "thinking", "thinking_budget"), ()),
    # State that the server would have to keep
    **dict.fromkeys(("previous_response_id", "conversation", "thread", "compaction"), ()),
}
# Each field of `Sampling` is a field here, and most have the same values.
_AS_THEY_ARE = ("ignore_eos", *(field.name for field in dataclasses.fields(Sampling)))
_SAMPLER_NAMES = {"typ_p": "typical_p", "temp": "temperature", **{name: name for name in SAMPLERS}}
_LEVELS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_BILLING = re.compile(r"^x-anthropic-billing-header:(?: ?\w+=[^;\s]*;?){0,16}\s*", re.MULTILINE)


class Generation(Request):
    only: ClassVar = _OPTIONS_ELSEWHERE
    aliases: ClassVar = {"repeat_penalty": "repetition_penalty", "typ_p": "typical_p"}
    lengths: ClassVar = {
        "logit_bias": limits.BIASES,
        "dry_sequence_breakers": limits.BREAKERS,
        "samplers": limits.LISTED_NAMES,
    }

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json | Items[Items[Any]] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    cache_salt: str | None = None
    # llama-server's
    json_schema: Json | None = None
    cache_prompt: bool | None = None
    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Items[str] | None = None
    top_n_sigma: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    samplers: Items[str] | None = None

    def users(self) -> set[str]:
        """How the request names the person that it is for."""
        raise NotImplementedError

    def options(self, served: Served, **own: Any) -> Json:
        given = {name: getattr(self, name) for name in _AS_THEY_ARE}
        # llama-server and vLLM spell "off", "random" and "no limit" as -1.
        given["top_k"] = 0 if self.top_k == -1 else self.top_k
        given["seed"] = None if self.seed == -1 else self.seed
        given["samplers"] = self._samplers(served)
        if own.get("max_tokens") in (-1, -2):
            own["max_tokens"] = ENDLESS
        if self.json_schema is not None:
            if own.get("schema") is not None:
                raise ApiError("the answer has two formats", param="json_schema")
            own.update(schema=self.json_schema, show_schema=False)
        given.update(regex=self.regex, grammar=self.grammar or None, cache=self.cache_prompt)
        given.update(logit_bias=self._biases(), **served.identity(self.users(), self.cache_salt))
        return {name: value for name, value in (given | own).items() if value is not None}

    def _biases(self) -> Json | None:
        """llama-server also takes pairs, and false for a token that must never come."""
        if self.logit_bias is None:
            return None
        pairs = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
        if any(len(pair) != 2 or not isinstance(pair[0], (int, str)) for pair in pairs):
            raise ApiError("`logit_bias` must pair token ids with numbers", param="logit_bias")
        return {token: -math.inf if bias is False else bias for token, bias in pairs}

    def _samplers(self, served: Served) -> list[str] | None:
        """Clients list all that some server has. The settings of those that cuca lacks are refused
        unless they are off, and `infill` has none."""
        known: dict[str, None] = {}
        for name in self.samplers or ():
            if name in _SAMPLER_NAMES:
                known[_SAMPLER_NAMES[name]] = None
            elif name in ("tfs_z", "top_a", "adaptive_p", "infill"):
                served.exchange.ignore(f"samplers.{name}")
            else:
                message = f"`samplers` can name only {', '.join(SAMPLERS)}; not `{name[:64]}`"
                raise ApiError(message, param="samplers")
        return list(known) or None


class OpenAiGeneration(Generation):
    user: str | int | None = None
    safety_identifier: str | None = None

    def users(self) -> set[str]:
        return {str(name) for name in (self.user, self.safety_identifier) if name not in (None, "")}


def thinking_options(
    served: Served, field: str, effort: str | bool | None, budget: int | None = None
) -> Json:
    """The options for an API's reasoning effort or switch, which the request gave as `field`."""
    able = served.model.capabilities if effort is not None or budget else None
    if effort == "minimal":
        effort = "low" if able and able.reasoning and not able.can_disable_thinking else False
    elif isinstance(effort, str):
        if effort != "none" and effort not in _LEVELS:
            raise ApiError(f"the reasoning effort `{effort}` is not known", param=field)
        effort = _LEVELS.get(effort, False)
    if able and not able.reasoning and (effort or budget):
        served.exchange.ignore(field)
        return {}
    return {"thinking": effort, "thinking_budget": budget}


def format_options(kind: str, schema: Json | None, description: str | None = None) -> Json:
    """The options for one of OpenAI's formats."""
    if kind == "text":
        return {}
    if kind == "json_object":  # the API leaves it to the caller to ask for JSON
        return {"schema": schema or {"type": "object"}, "show_schema": False}
    if schema is None:
        raise ApiError("the format `json_schema` needs a `schema`")
    return {"schema": {"description": description, **schema} if description else schema}


def without_billing(history: list[Message], served: Served) -> list[Message]:
    """Claude Code opens its system prompt with a line for Anthropic's billing, and gateways pass
    it on. It changes in each request, so nothing after it could come from the prefix cache."""

    def cleaned(text: Any) -> Any:
        if not isinstance(text, str) or "x-anthropic-billing-header:" not in text:
            return text
        served.exchange.ignore("x-anthropic-billing-header")
        return _BILLING.sub("", text)

    if not history or history[0].get("role") not in ("system", "developer"):
        return history
    content = cleaned(history[0].get("content"))
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = [{**part, "text": cleaned(part["text"])} for part in content]
    return [{**history[0], "content": content}, *history[1:]]


def timings_of(usage: Usage, timings: Timings) -> Json:
    """How fast a reply came, as llama-server tells it."""

    def phase(name: str, tokens: int, timed: int, seconds: float) -> Json:
        known = timed > 0 and seconds > 0
        return {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / timed if known else None,
            f"{name}_per_second": timed / seconds if known else None,
        }

    read, written = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        **phase("prompt", read, read, timings.prompt_s),
        # The first token comes out of the prompt's last step.
        **phase("predicted", written, written - 1, timings.decode_s),
    }

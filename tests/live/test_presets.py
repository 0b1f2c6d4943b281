"""Real models. CUCA_LIVE_MODELS names them, joined by commas, or is `presets` for all those."""

import os
from typing import Literal

import pydantic
import pytest

import cuca
from cuca.sources.presets import PRESETS

NAMED = os.environ.get("CUCA_LIVE_MODELS", "")
SOURCES = [n for n in PRESETS if "-mtp-" not in n] if NAMED == "presets" else NAMED.split(",")
pytestmark = pytest.mark.skipif(not NAMED, reason="set CUCA_LIVE_MODELS to run real models")


@pytest.fixture(scope="module", params=SOURCES)
def model(request):
    device = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
    with cuca.load(request.param, device=device, sampling=cuca.Sampling(temperature=0)) as loaded:
        yield loaded


@pytest.fixture
def brief(model):
    able = model.capabilities
    always_thinks = able.reasoning and not able.can_disable_thinking
    return {"max_tokens": 600, "thinking_budget": 300} if always_thinks else {"max_tokens": 150}


def test_a_chat_of_several_turns(model, brief):
    history = []
    for country, city in [("France", "Paris"), ("Italy", "Rome"), ("Japan", "Tokyo")]:
        history.append({"role": "user", "content": f"What is the capital of {country}?"})
        with model.chat_stream(history, **brief) as stream:
            text = "".join(event.text for event in stream if isinstance(event, cuca.Text))
        assert city in text and text == stream.reply.text
        history.append(stream.reply.message)
    assert stream.reply.finish_reason == "stop"


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia", "Africa", "America"]


class Trip(pydantic.BaseModel):
    days: int = pydantic.Field(ge=1, le=30)
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)


def test_concurrent_replies_follow_a_nested_schema(model, brief):
    count = int(os.environ.get("CUCA_LIVE_REQUESTS", "8"))
    prompts = (f"Plan trip number {number}." for number in range(count))
    replies = dict(model.chat_many(prompts, schema=Trip, temperature=1, **brief))
    assert len(replies) == count
    whole = [reply for reply in replies.values() if reply.finish_reason != "length"]
    assert whole and all(isinstance(reply.parsed, Trip) for reply in whole)
    print(f"{len(whole)} valid objects, {count - len(whole)} cut")


def weather(city: str) -> str:
    """Gives the present temperature in a city."""
    return "37 degrees"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tool_round_trip(model, brief, choice):
    if not model.capabilities.tools:
        pytest.skip("the template has no tools")
    history = [{"role": "user", "content": "Use the tool: how warm is it in Cairo now?"}]
    reply = model.chat(history, tools=[weather], tool_choice=choice, **brief)
    assert reply.finish_reason == "tool_calls" and "Cairo" in reply.tool_calls[0].arguments["city"]
    history += [reply.message, *(c.result(weather(**c.arguments)) for c in reply.tool_calls)]
    assert "37" in model.chat(history, tools=[weather], **brief).text


def test_thinking_comes_apart_from_a_typed_answer(model):
    if not model.capabilities.reasoning:
        pytest.skip("the template has no thinking")
    options = {"thinking": True, "thinking_budget": 300, "max_tokens": 500}
    reply = model.chat("Think it over: where is the Louvre?", schema=Place, **options)
    assert reply.thinking and reply.parsed.continent == "Europe"

"""What a host program brings: threads of its own, a second model, and any text and paths."""

import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuca
from checkpoints import write_checkpoint
from cuca import _native, cli
from tiny_models import custom, ids, load, tiny

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def test_other_threads_run_during_native_calls():
    """With no forced switches, the ticker runs only where a call lets go of the GIL."""
    ticks, done, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not done.is_set():
            ticks.append(time.sleep(0.0001))

    def lets_it_tick(call):
        before = len(ticks)
        return any(call() and len(ticks) > before for _ in range(100_000))

    path = os.fspath(tiny())
    with load() as model, ThreadPoolExecutor(1) as pool:
        file, text = _native.Gguf(path), "w1 w2 " * 100
        calls = {
            "open": lambda: _native.Gguf(path),
            "vocabulary": lambda: _native.Tokenizer(file),
            "encode": lambda: model.tokenizer.encode(text),
            "generate": lambda: model.complete([1], max_tokens=4),
        }
        sys.setswitchinterval(1000)
        try:
            pool.submit(tick)
            held = [name for name, call in calls.items() if not lets_it_tick(call)]
        finally:
            done.set()
            sys.setswitchinterval(interval)
    assert held == []


def test_two_models_run_at_once_and_one_outlives_the_other():
    def ask(model):
        return model.complete(ids(70), max_tokens=40, seed=1, ignore_eos=True).tokens

    with load("llama") as first, ThreadPoolExecutor(4) as pool:
        with load("qwen35") as second:
            alone = [ask(first), ask(second)]
            assert list(pool.map(ask, [first, second] * 4)) == alone * 4
        assert ask(first) == alone[0]


def test_any_text_reaches_the_model_as_it_is(tmp_path):
    path = custom(tmp_path / "bytes.gguf", {"tokenizer.chat_template": TEMPLATE})
    with cuca.load(path, threads=1, context_length=64) as model:
        for text in ("", "a\0b", "\ufeffa\r\nb\r"):
            _, _, *own, _ = model.chat_tokens(text)
            assert model.tokenizer.decode(own) == text
        assert model.chat("\0", max_tokens=1).usage.prompt_tokens == 4
        with pytest.raises(cuca.ContextLengthError) as raised:
            model.chat("a" * 2_000_000)
        assert raised.value.prompt_tokens == 2_000_003
        with pytest.raises(cuca.ConfigError, match="lone surrogate"):
            model.chat("\ud83d")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid some of these names")
@pytest.mark.parametrize("name", ["世 ?#%20[x]*:\n'\"", "caf\udce9"], ids=["signs", "latin-1"])
def test_paths_may_hold_any_characters(tmp_path, name, capsys):
    (folder := tmp_path / name).mkdir()
    checkpoint = write_checkpoint(folder / name)
    for source in (shutil.copy(tiny(), folder / f"{name}.gguf"), checkpoint):
        with cuca.load(source, cache_dir=folder, threads=1) as model:
            assert len(model.complete([1], max_tokens=1, ignore_eos=True).tokens) == 1
    with pytest.raises(SystemExit, match="0"):
        cli.main(["rm", str(checkpoint), "--cache-dir", str(folder)])
    assert "converted q8_0" in capsys.readouterr().out

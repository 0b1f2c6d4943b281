"""The model as a guest in somebody's process: signals, forks, exits and forgotten objects."""

import asyncio
import ctypes
import gc
import os
import pickle
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import cuca
from tiny_models import eventually, ids, load, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, forks and signals")
ENDLESS = {"ignore_eos": True}


def run(code):
    """What a script prints. It must exit cleanly and in silence, with warnings on."""
    head = "import asyncio, os, signal, sys, threading, time, cuca\npath = sys.argv[1]\n"
    flags = ["-X", "dev", "-W", "ignore:This process:DeprecationWarning"]
    command = [sys.executable, *flags, "-c", head + textwrap.dedent(code), tiny()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def resources():
    gc.collect()
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]


def returns_to(before):
    eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_a_forked_child_is_told_to_spawn_and_can_load_its_own():
    printed = run("""
        model = cuca.load(path, threads=2)
        ask = lambda model: model.complete([1, 5], max_tokens=5, seed=1).tokens
        before = ask(model)
        stream = model.complete_stream([1], ignore_eos=True).__enter__()
        if os.fork() == 0:
            for call in (lambda: ask(model), lambda: list(stream)):
                try:
                    call()
                except cuca.CucaError as error:
                    print("spawn" in str(error))
            model.close()
            print(ask(cuca.load(path, threads=2)) == before)
            sys.exit()
        print(os.wait()[1] == 0, ask(model) == before, bool(next(stream)))
    """)
    assert printed == ["True"] * 6


def test_ctrl_c_ends_a_load_a_prompt_and_decoding():
    printed = run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(*_):
            os.kill(os.getpid(), signal.SIGINT)
        def once_running():
            while not model.stats().active:
                time.sleep(0.001)
            interrupt()

        Located, released = cuca.sources.Located, threading.Event()
        resolve = Located.resolve
        Located.resolve = lambda self: (interrupt(), released.wait(), resolve(self))[2]
        try:
            cuca.load(path)
        except KeyboardInterrupt:
            print("load")
        Located.resolve = resolve
        released.set()

        model = cuca.load(path, threads=1, batch_tokens=8)
        for name, prompt in ("prompt", [5] * 4000), ("decoding", [1]):
            threading.Thread(target=once_running).start()
            try:
                model.complete(prompt, ignore_eos=True)
            except KeyboardInterrupt:
                print(name, len(model.complete([1], max_tokens=3, ignore_eos=True).tokens))
            print(model.stats().active)
    """)
    assert printed == ["load", "prompt", "3", "0", "decoding", "3", "0"]


def test_a_process_exits_cleanly_with_work_in_progress():
    printed = run("""
        model = cuca.load(path, threads=2)
        stream = model.complete_stream([1], ignore_eos=True)
        next(stream)
        def work():
            try:
                model.complete([2], ignore_eos=True)
            except cuca.ClosedError:
                pass
        threading.Thread(target=work, daemon=True).start()

        async def main():
            other = await cuca.LocalModel.load(path, threads=1)
            await anext(kept := other.chat_stream("w1", ignore_eos=True))
            asyncio.ensure_future(other.complete([1], ignore_eos=True))
            asyncio.ensure_future(cuca.LocalModel.load(path))
            await asyncio.sleep(0)
            return kept
        kept = asyncio.run(main())
        print("done")
    """)
    assert printed == ["done"]


def test_a_dropped_model_closes_once_its_streams_are_dropped_too():
    before = resources()
    stream = load().complete_stream([1], max_tokens=400, **ENDLESS)
    gc.collect()
    assert list(stream) and len(stream.reply.tokens) == 400
    del stream
    returns_to(before)
    assert str(tiny()) not in Path("/proc/self/maps").read_text()


def test_loads_loops_and_cancelled_loads_leave_nothing_behind():
    async def main(delay):
        loading = asyncio.ensure_future(cuca.LocalModel.load(tiny(), threads=2))
        async with await cuca.LocalModel.load(tiny(), threads=2) as model:
            await model.chat("w1", max_tokens=2)
        loading.cancel()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(cuca.LocalModel.load(tiny(), threads=2), delay)
        return model

    before = resources()
    models = [asyncio.run(main(delay)) for delay in (0, 1e-5, 1e-4)]
    returns_to(before)
    assert all(model.closed for model in models)


def test_a_stream_outlives_its_event_loop():
    model = asyncio.run(cuca.LocalModel.load(tiny(), threads=1))
    stream = model.complete_stream([1], max_tokens=300, **ENDLESS)

    async def read(count):
        return [await anext(stream) for _ in range(count)]

    assert asyncio.run(read(2)) + asyncio.run(read(2))
    stream = None
    eventually(lambda: model.stats().active == 0)
    asyncio.run(model.close())


def test_generation_goes_on_while_python_holds_the_gil():
    hold_gil = ctypes.PyDLL(None).usleep
    interval = sys.getswitchinterval()
    with load() as model, model.complete_stream(ids(200), max_tokens=100, **ENDLESS) as stream:
        sys.setswitchinterval(1000)
        try:
            for _ in range(60_000):
                if not ((stats := model.stats()).active or stats.queued):
                    break
                hold_gil(1000)
        finally:
            sys.setswitchinterval(interval)
        assert model.stats().active == 0
        assert list(stream) and len(stream.reply.tokens) == 100


def test_progress_comes_on_the_callers_thread_and_its_error_ends_the_load(monkeypatch):
    resolve, seen = cuca.sources.Located.resolve, []

    def downloading(located):
        located.watch.report("download", 1, 2)
        return resolve(located)

    def note(progress):
        seen.append((progress.stage, threading.current_thread()))

    monkeypatch.setattr(cuca.sources.Located, "resolve", downloading)
    before = resources()
    load(on_progress=note).close()
    asyncio.run(cuca.LocalModel.load(tiny(), on_progress=note))
    assert (
        seen
        == [(stage, threading.current_thread()) for stage in ("download", "upload", "upload")] * 2
    )
    with pytest.raises(ZeroDivisionError):
        load(on_progress=lambda progress: 1 / 0)
    returns_to(before)


def test_a_model_cannot_be_pickled():
    with load() as model, pytest.raises(cuca.ConfigError, match="config"):
        pickle.dumps(model)


def test_close_returns_the_pools_on_every_reload():
    """An allocator that is left to itself zeroes the second pool, and then keeps it."""
    printed = run("""
        import pathlib, re
        status = pathlib.Path("/proc/self/status")
        held = lambda: int(re.search(r"RssAnon:\\s*(\\d+)", status.read_text())[1])
        closed = []
        for _ in range(5):
            with cuca.load(path, threads=1, kv_tokens=1 << 16) as model:
                model.complete([1], max_tokens=1)
            closed.append((model, held()))
        print((closed[-1][1] - closed[0][1]) >> 10, model.placement.parts[0].kv_bytes >> 20)
    """)
    grown_mib, pool_mib = map(int, printed)
    assert grown_mib < pool_mib / 4

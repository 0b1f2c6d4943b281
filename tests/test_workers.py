"""The threads that prepare requests: fairness, and stopping."""

import asyncio
import threading

import pytest

from cuca._engine import workers
from cuca._engine.workers import PLACES, Work, Workers
from cuca.chat.interrupt import checkpoint
from serving import eventually


@pytest.fixture(autouse=True)
def brief_turns(monkeypatch):
    monkeypatch.setattr(workers, "QUICK_S", 0.002)


class Endless:
    def __init__(self):
        self.running = []

    def __call__(self):
        self.running.append(None)
        try:
            while True:
                checkpoint()
        finally:
            self.running.pop()


def test_endless_jobs_starve_neither_a_quick_nor_a_slow_one_and_stop_when_cancelled():
    def slow():
        for _ in range(20_000):
            checkpoint()
        return "slow"

    async def main():
        pool = Workers()
        flood = [pool.run(Work(endless, ("flood",))) for _ in range(4 * PLACES)]
        try:
            others = asyncio.gather(pool.run(lambda: "quick"), pool.run(Work(slow, ("other",))))
            assert await asyncio.wait_for(others, 60) == ["quick", "slow"]
            assert not any(job.done() for job in flood)
        finally:
            for job in flood:
                job.cancel()
            await asyncio.sleep(0)

    endless = Endless()
    asyncio.run(main())
    eventually(lambda: not endless.running)


def test_clients_take_turns_and_each_keeps_its_order(monkeypatch):
    monkeypatch.setattr(workers, "PLACES", 1)

    async def main():
        pool, gate, order = Workers(), threading.Event(), []
        jobs = [pool.run(gate.wait)]
        for name in ("a1", "a2", "a3", "a4", "b1", "b2"):
            jobs.append(pool.run(Work(lambda name=name: order.append(name), (name[0],))))
        gate.set()
        await asyncio.gather(*jobs)
        return order

    assert asyncio.run(main()) == ["a1", "b1", "a2", "b2", "a3", "a4"]


def test_an_error_reaches_the_caller_and_frees_its_place():
    async def main():
        pool = Workers()
        for _ in range(PLACES + 1):
            with pytest.raises(ZeroDivisionError):
                await asyncio.wait_for(pool.run(lambda: 1 / 0), 60)

    asyncio.run(main())

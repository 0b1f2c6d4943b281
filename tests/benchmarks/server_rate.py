"""Tokens a second of concurrent streams, in process and through the server.

    python tests/benchmarks/server_rate.py [MODEL] [--device cuda]

One model serves both, in turns. The clients are bare sockets in a process of their own.
"""

import argparse
import asyncio
import json
import socket
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def bodies(args):
    options = {"max_tokens": args.tokens, "ignore_eos": True}
    return [
        {"messages": [{"role": "user", "content": f"Tell story {n}."}], "seed": n, **options}
        for n in range(args.streams)
    ]


def clients(port, requests):
    async def one(body):
        data = json.dumps({**body, "stream": True}).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(head + b"Content-Length: %d\r\n\r\n" % len(data) + data)
        answer = await reader.read()
        writer.close()
        assert b'"finish_reason":"length"' in answer, answer[-300:]

    async def every():
        await asyncio.gather(*map(one, requests))

    asyncio.run(every())


async def measure(args, pool):
    import uvicorn

    from cuca import LocalModel
    from cuca.server import create_app

    fields = {"device": args.device, "max_sequences": args.streams, "threads": args.threads}
    async with await LocalModel.load(args.source, **fields) as model:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        server = uvicorn.Server(uvicorn.Config(create_app(model), log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))

        async def one(body):
            async with model.chat_stream(**body) as stream:
                async for _ in stream:
                    pass

        ways = {
            "in process": lambda: asyncio.gather(*map(one, bodies(args))),
            "served": lambda: asyncio.wrap_future(
                pool.submit(clients, listener.getsockname()[1], bodies(args))
            ),
        }
        await ways["served"]()  # warms both the cache and the clients' process
        rates = {name: [] for name in ways}
        for _ in range(args.rounds):
            for name, run in ways.items():
                began, busy = time.perf_counter(), time.thread_time()
                await run()
                tokens = args.streams * args.tokens
                rates[name].append(tokens / (time.perf_counter() - began))
                each = (time.thread_time() - busy) / tokens * 1e6
                print(f"{name}: {rates[name][-1]:.0f} tokens/s, {each:.0f} us of Python a token")
        server.should_exit = True
        await serving
    inside, served = map(statistics.median, rates.values())
    print(f"served / in process: {served / inside:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    for flag, default in {"streams": 64, "tokens": 48, "rounds": 3, "threads": None}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        asyncio.run(measure(parser.parse_args(), pool))

"""Mixed clients on three synthetic models, under a memory limit that fits two. Linux only.

python tests/benchmarks/several_models.py --seconds 300
"""

import argparse
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import cuca
from cuca.verify import synthetic
from serving import CHAT, HELLO, MESSAGES, SHAPE, command

CONTEXT, TOKENS = 256, 2
SHORT = {"num_predict": TOKENS, "ignore_eos": True}
REQUESTS = [
    (CHAT, {"messages": HELLO, "max_tokens": TOKENS, "stream": True}),
    (MESSAGES, {"messages": HELLO, "max_tokens": TOKENS}),
    ("/v1/embeddings", {"input": "Hello"}),
    ("/api/chat", {"messages": HELLO, "options": SHORT}),
    ("/api/generate", {"prompt": "Hello", "options": SHORT, "stream": False}),
    ("/api/embed", {"input": ["a", "b"]}),
]


def mebibytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--pause", type=float, default=5, help="a client's mean, in seconds")
    args = parser.parse_args()
    # Nearly all of such a model is weights that each token reads, so all of it is resident.
    shape = replace(SHAPE, width=1024, ffn=4096, layers=4, context=CONTEXT, type="Q8_0")
    with tempfile.TemporaryDirectory() as folder:
        paths = [synthetic.write(shape, Path(folder, f"{n}.gguf"), ord(n)) for n in "abc"]
        each = cuca.plan(paths[0], context_length=CONTEXT).parts[0].total_bytes
        limit = int(2.5 * each)
        flags = [*paths[1:], "-c", CONTEXT, "--memory-limit", limit]
        with command(paths[0], *flags) as (server, process):
            idle = mebibytes(process.pid, "VmRSS")
            outcomes, longest, planned = load(server, args)
            peak = mebibytes(process.pid, "VmHWM")
    print(f"{dict(outcomes)}; the longest took {longest:.1f} s")
    print(f"MiB: a model {each >> 20}, the limit {limit >> 20}, most loaded {planned >> 20}")
    print(f"MiB resident: {idle:.0f} with no model, and at the peak {peak - idle:.0f} more")
    sys.exit(set(outcomes) != {"answered"} or planned > limit or peak - idle > limit / 2**20)


def load(server, args):
    """How requests ended, the longest wait, and the most that `/api/ps` showed as loaded."""
    end, done = time.monotonic() + args.seconds, threading.Event()

    def client(number):
        draw, results = random.Random(number), []
        while not done.wait(draw.uniform(0, 2 * args.pause)):
            (route, body), began = draw.choice(REQUESTS), time.monotonic()
            answer = server.post(route, {**body, "model": draw.choice("abc")})
            last = answer.body[-1] if isinstance(answer.body, list) else answer.body
            whole = answer.status == 200 and "error" not in last
            results.append(("answered" if whole else str(last), time.monotonic() - began))
        return results

    with ThreadPoolExecutor(args.clients) as threads:
        clients, planned = threads.map(client, range(args.clients)), 0
        try:
            while time.monotonic() < end:
                planned = max(planned, sum(m["size"] for m in server.ask("/api/ps")[1]["models"]))
                time.sleep(0.5)
        finally:
            done.set()
        results = [result for each in clients for result in each]
    return Counter(outcome for outcome, _ in results), max(s for _, s in results), planned


if __name__ == "__main__":
    main()

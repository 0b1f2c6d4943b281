"""A streamed chat of two turns: python examples/chat.py [MODEL]"""

import asyncio
import os
import sys

from cuca import LocalModel

SOURCE = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


async def main() -> None:
    device = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
    async with await LocalModel.load(SOURCE, device=device) as model:
        history = []
        for question in ("What is the capital of France?", "And what is the capital of Italy?"):
            print(f"> {question}")
            history.append({"role": "user", "content": question})
            async with model.chat_stream(history, temperature=0, max_tokens=40) as stream:
                async for event in stream:
                    print(event.text, end="", flush=True)
            history.append(stream.reply.message)
            print(f"\n[{stream.reply.usage.cached_tokens} prompt tokens came from the cache]")


asyncio.run(main())

"""llama-server's /tokenize and /detokenize."""

from __future__ import annotations

from functools import partial

from cuca import Tokenizer
from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.errors import ContextLengthError
from cuca.protocols.bodies import Items, Request
from cuca.protocols.served import Served
from cuca.protocols.wire import Json, Lazy
from cuca.tokenizer import PromptBounds


class Tokenize(Request):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    async def answer(self, served: Served) -> Json:
        tokenizer = served.model.tokenizer
        tokens = await served.exchange.offload(partial(self._encode, tokenizer))
        return {"tokens": Lazy(partial(_piece, tokenizer), tokens) if self.with_pieces else tokens}

    def _encode(self, tokenizer: Tokenizer) -> list[int]:
        limits.TEXT.check("`content`", len(self.content))
        bounded = tokenizer.within(PromptBounds(limits.TOKENS.most, 0, checkpoint))
        try:
            tokens = bounded.encode(self.content, self.parse_special)
        except ContextLengthError:
            raise limits.TOKENS.error("`content`") from None
        if not self.add_special:
            return tokens
        end = tokenizer.eos_id
        return (
            tokenizer.with_bos([])
            + tokens
            + ([end] if tokenizer.add_eos and end is not None else [])
        )


def _piece(tokenizer: Tokenizer, token: int) -> Json:
    """A piece that is not whole characters is given as its bytes."""
    data = tokenizer.token_bytes(token)
    try:
        return {"id": token, "piece": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(data)}


class Detokenize(Request):
    lengths = {"tokens": limits.TOKENS}  # noqa: RUF012

    tokens: Items[int]

    async def answer(self, served: Served) -> Json:
        decode = partial(served.model.tokenizer.decode, self.tokens)
        return {"content": await served.exchange.perform(decode)}

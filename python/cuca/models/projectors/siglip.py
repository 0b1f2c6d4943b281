"""SigLIP, and the two projectors that are built on it: SmolVLM's and Gemma 3's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cuca.errors import ConfigError
from cuca.graph import Builder, Layer, Value
from cuca.graph.ops import Rope
from cuca.models.blocks import attention
from cuca.models.projectors.base import Projector, Resize, Size, looked_up, transposed

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096  # the processor's own bound, in pixels
_MOST_ACROSS = 16  # tiles


def encoder_layer(layer: Layer, x: Value, rotation: Rope | None = None) -> Value:
    x += attention(layer, layer.layer_norm("ln1", x), rotation, both_ways=True)
    inner = layer.linear("ffn_up", layer.layer_norm("ln2", x)).activate("gelu")
    return x + layer.linear("ffn_down", inner)


class _Siglip(Projector):
    """It reads square tiles of one size."""

    def set_tile(self, m: Builder, merge: int, most_tokens: int | None) -> None:
        self.side, self.merge = m.integer("image_size"), m.integer("projector.scale_factor", merge)
        # SmolVLM's 2B models have 27 patches of 14 pixels in a side of 384, and ignore the rest.
        if self.side // self.patch % self.merge:
            raise m.disagrees("image_size", f"a token is {self.token_side} pixels wide")
        self.tile_tokens = (self.side // self.token_side) ** 2
        if most_tokens and most_tokens < self.tile_tokens:
            raise ConfigError(
                f"max_image_tokens={most_tokens}, but this model needs {self.tile_tokens} at least"
            )

    def tower(self, m: Builder) -> Value:
        positions = m.constant("v.position_embd.weight", self.tile_patches * m.width)
        x = self.embedded(m, self.pixels(m)) + looked_up(m, positions, m.width)
        for layer in m.layers:
            x = encoder_layer(layer, x)
        return m.layer_norm("v.post_ln", x)


class Gemma3(_Siglip):
    families = ("gemma3",)
    placeholder = "<start_of_image>"
    resampling = "BILINEAR"

    def configure(self, m: Builder, most_tokens: int | None) -> None:
        self.set_tile(m, 4, most_tokens)

    def describe(self, m: Builder) -> Value:
        x = m.norm("mm.soft_emb_norm", self.merged(m, self.tower(m), mean=True))
        return m.linear(transposed(m, "mm.input_projection"), x)

    def scaled(self, width: int, height: int) -> Size:
        return self.side, self.side

    def pieces(self, width: int, height: int) -> Sequence[str | int]:
        return "\n\n<start_of_image>", self.tile_tokens, "<end_of_image>\n\n"


class Idefics3(_Siglip):
    """An image is cut into tiles, and a last tile shows all of it."""

    families = ("llama",)
    placeholder = "<image>"
    resampling = "LANCZOS"

    def configure(self, m: Builder, most_tokens: int | None) -> None:
        self.set_tile(m, 2, most_tokens)
        self.edge = min(m.integer("preproc_image_size", 4 * self.side), _LONGEST_EDGE)
        if self.edge > _MOST_ACROSS * self.side:
            raise m.disagrees("preproc_image_size", f"a tile is only {self.side} pixels wide")
        if most_tokens:
            across = math.isqrt(max(most_tokens // self.tile_tokens - 1, 1))
            self.edge = min(self.edge, across * self.side)
        self.most_tiles = math.ceil(self.edge / self.side) ** 2 + 1

    def describe(self, m: Builder) -> Value:
        return m.linear("mm.model.fc", self.merged(m, self.tower(m)))

    def _stretched(self, width: int, height: int) -> Size:
        """The longer side becomes `edge`, and the other an even number."""
        ratio = width / height
        short = int(self.edge / ratio if width >= height else self.edge * ratio)
        short = max(short + short % 2, 1)
        return (self.edge, short) if width >= height else (short, self.edge)

    def scaled(self, width: int, height: int) -> Size:
        width, height = self._stretched(width, height)
        ratio, long = width / height, self._whole_tiles(max(width, height))
        short = self._whole_tiles(int(long / ratio if width >= height else long * ratio))
        return (long, short) if width >= height else (short, long)

    def _whole_tiles(self, pixels: int) -> int:
        return max(math.ceil(pixels / self.side), 1) * self.side

    def _places(self, width: int, height: int) -> list[list[tuple[int, int]]]:
        """Each tile's row and column, row by row. There are none where one would hold it all."""
        columns, rows = (pixels // self.side for pixels in self.scaled(width, height))
        return [[(y, x) for x in range(columns)] for y in range(rows) if rows * columns > 1]

    def tiles(self, image: Image, resize: Resize) -> Sequence[Image]:
        large = resize(resize(image, self._stretched(*image.size)), self.scaled(*image.size))
        side, places = self.side, (place for row in self._places(*image.size) for place in row)
        cut = [large.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)) for y, x in places]
        return [*cut, resize(large, (side, side))]

    def pieces(self, width: int, height: int) -> Sequence[str | int]:
        around = "<fake_token_around_image>"
        pieces: list[str | int] = []
        for row in self._places(width, height):
            for y, x in row:
                pieces += f"{around}<row_{y + 1}_col_{x + 1}>", self.tile_tokens
            pieces.append("\n")
        return [*pieces, "\n" * bool(pieces) + f"{around}<global-img>", self.tile_tokens, around]

"""Pixtral, the projector of Mistral 3. A marker ends each row of an image's tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cuca.graph import Builder, Value
from cuca.graph.ops import Activation
from cuca.models.blocks import attention, gated_ffn
from cuca.models.projectors.base import COLUMN, ROW, Projector, Size, axial_rope
from cuca.models.rotary import head_size


class Pixtral(Projector):
    families = ("mistral3", "llama")
    placeholder = "[IMG]"

    def configure(self, m: Builder, most_tokens: int | None) -> None:
        self.merge = m.integer("spatial_merge_size", 1)
        self.edge = m.integer("preproc_image_size", m.integer("image_size"))
        if most_tokens:
            self.edge = min(self.edge, math.isqrt(most_tokens) * self.token_side)
        self.tile_tokens = math.ceil(self.edge / self.token_side) ** 2

    def describe(self, m: Builder) -> Value:
        m.ignore("v.token_embd.img_break")  # a copy of that marker's row in the model
        x = m.norm("v.pre_ln", self.embedded(m, self.pixels(m)))
        size, base = head_size(m.layers[0]), m.number("rope.freq_base", 1e4)
        rotation = axial_rope(size, "adjacent", base, (ROW, COLUMN), staggered=True)
        curve: Activation = "exact_gelu" if m.metadata.get("clip.use_gelu") else "silu"
        for layer in m.layers:
            x += attention(layer, layer.norm("ln1", x), rotation, both_ways=True)
            x += gated_ffn(layer, layer.norm("ln2", x), curve)
        if m.has("mm.patch_merger"):
            x = self.merged(m, m.norm("mm.input_norm", x))
            by_channel = np.arange(x.width).reshape(-1, m.width).T.ravel()
            x = m.linear("mm.patch_merger", x.gather(by_channel))
        else:
            x = self.merged(m, x)
        return m.linear("mm.2", m.linear("mm.1", x).activate("exact_gelu"))

    def scaled(self, width: int, height: int) -> Size:
        shrink, side = max(width / self.edge, height / self.edge, 1), self.token_side
        columns, rows = (math.ceil(max(int(size / shrink), 1) / side) for size in (width, height))
        return columns * side, rows * side

    def pieces(self, width: int, height: int) -> Sequence[str | int]:
        rows, columns = self.grid(width, height)
        row: list[str | int] = [columns, "[IMG_BREAK]"]
        return [*row * (rows - 1), columns, "[IMG_END]"]

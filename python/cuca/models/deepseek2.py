"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

import math
from dataclasses import replace

from cuca.graph import Builder, Value
from cuca.graph.ops import PositionScale
from cuca.models.blocks import feed_forward, latent_attention
from cuca.models.blocks.ffn import Score
from cuca.models.registry import family
from cuca.models.rotary import original_context, rope


@family("deepseek2", "glm4moelite")  # the latter is Ollama's name for GLM's
def deepseek2(m: Builder) -> Value:
    x, rotation, gain = m.embed(), rope(m, "adjacent"), 1.0
    slope = m.number("rope.scaling.yarn_log_multiplier", 0.0)
    if slope and m.key("rope.scaling.type", "") == "yarn":
        # YaRN's factor is on the whole score here, and not on the turned columns alone.
        gain = (1 + slope * math.log(max(m.number("rope.scaling.factor", 1.0), 1))) ** 2
        stated = m.number("rope.scaling.yarn_attn_factor", 0.0) or 1.0
        rotation = replace(rotation, magnitude=m.number("rope.scaling.attn_factor", stated))
    beta = m.number("attention.temperature_scale", 0.0)
    period = m.integer("attention.temperature_length", 0) or original_context(m)
    growth = PositionScale(beta, period) if beta else None
    for layer in m.layers:
        x += latent_attention(layer, layer.norm("attn_norm", x), rotation, gain, growth)
        # GLM's files name no score, but only sigmoids have a selection bias.
        score: Score = "sigmoid" if layer.has("exp_probs_b", ".bias") else "softmax"
        x += feed_forward(layer, layer.norm("ffn_norm", x), score=score, renormalise=False)
    return m.head(m.norm("output_norm", x))

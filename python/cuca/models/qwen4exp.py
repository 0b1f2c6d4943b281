"""Qwen3.8-Flash-Next: Qwen 3.5 on several streams, with sparse attention and an n-gram table."""

from cuca.graph import Builder, Value
from cuca.graph.formula import parts
from cuca.models.blocks import attention, delta_net, feed_forward
from cuca.models.blocks.sparse import Indexer
from cuca.models.blocks.streams import HyperConnection, stream_count, with_ngrams
from cuca.models.registry import family
from cuca.models.rotary import mrope


@family("qwen4exp")
def qwen4exp(m: Builder) -> Value:
    streams = parts(m.with_images(m.embed())) * stream_count(m, "hyper_connection.count")
    rotation, period = mrope(m), m.integer("full_attention_interval", 4)
    indexer, hashing = Indexer(m, rotation), m.key("ple.layers", [])
    if not isinstance(hashing, list | tuple) or hashing[1:]:  # the file has one set of hashes
        raise m.invalid("ple.layers", hashing)
    for layer in m.layers:
        if layer.index in hashing:
            streams = with_ngrams(layer, streams)
        mix = HyperConnection(layer, "hc_attn", streams)
        if layer.key("attention.recurrent_layers", not layer.is_last_of(period)):
            silu = m.key("ssm.silu_gate", False)
            mixed = delta_net(layer, mix.input, activation="silu" if silu else "sigmoid")
        else:
            blocks = indexer(layer, mix.input)
            mixed = attention(layer, mix.input, rotation, qk_norm="head", gated=True, blocks=blocks)
        mix = HyperConnection(layer, "hc_ffn", mix.add(mixed))
        streams = mix.add(feed_forward(layer, mix.input))
    return m.head(HyperConnection(m, "output_hc", streams).input)

"""BERT and its relatives: encoders, whose tokens all see each other."""

from cuca.errors import ModelFileError
from cuca.graph import Builder, Value
from cuca.graph.ops import Lookup
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.pooling import activation
from cuca.models.registry import family
from cuca.models.rotary import rope

_AXES = {"position_embd": 0, "token_types": 1}  # which of a token's coordinates finds its row


@family("bert")  # XLM-RoBERTa too
def bert(m: Builder) -> Value:
    if (positions := m.weight("position_embd").rows) < m.trained_context:
        raise m.disagrees("context_length", f"`position_embd.weight` has {positions} rows")
    m.most_positions = positions
    x = m.layer_norm("token_embd_norm", _typed(m, m.embed() + _lookup(m, "position_embd")))
    curve = activation(m, "hidden_activation", "gelu")
    for layer in m.layers:
        x = layer.layer_norm("attn_output_norm", x + attention(layer, x, None, both_ways=True))
        up = layer.linear(layer.projection("ffn_up", layer.integer("feed_forward_length")), x)
        x = layer.layer_norm("layer_output_norm", x + layer.linear("ffn_down", up.activate(curve)))
    return x


@family("nomic-bert")
def nomic_bert(m: Builder) -> Value:
    x, rotation = m.layer_norm("token_embd_norm", _typed(m, m.embed())), rope(m, "halves")
    for layer in m.layers:
        x = layer.layer_norm("attn_output_norm", x + attention(layer, x, rotation, both_ways=True))
        x = layer.layer_norm("layer_output_norm", x + gated_ffn(layer, x))
    return x


@family("modern-bert")
def modern_bert(m: Builder) -> Value:
    x, far = m.layer_norm("token_embd_norm", m.embed()), rope(m, "halves")
    near = rope(m, "halves", base=m.number("rope.freq_base_swa", 1e4), scaled=False)
    curve = activation(m, "hidden_activation", "gelu")
    for layer in m.layers:
        reach = window(layer, period=3, first=True)
        normed = layer.layer_norm("attn_norm", x) if layer.index else x
        x += attention(layer, normed, near if reach else far, window=reach, both_ways=True)
        x += gated_ffn(layer, layer.layer_norm("ffn_norm", x), curve)
    return m.layer_norm("output_norm", x)


def _typed(m: Builder, x: Value) -> Value:
    """With the row that tells a pair's first text from its second, if the file has those."""
    return x + _lookup(m, "token_types") if m.has("token_types") else x


def _lookup(m: Builder, name: str) -> Value:
    table = m.weight(name)
    if table.cols != m.width:
        raise ModelFileError(f"tensor `{table.tensor}` has {table.cols} columns, not {m.width}")
    rows = m.constant(table.tensor, table.rows * table.cols)
    return m.emit(name, Lookup(rows, m.width, _AXES[name]), m.width)

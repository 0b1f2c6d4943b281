"""The blocks that families are made of. Each adds a bias wherever the file has one."""

from cuca.models.blocks.ffn import experts, feed_forward, gated_ffn, squared_relu_ffn
from cuca.models.blocks.latent import latent_attention
from cuca.models.blocks.recurrent import delta_net, mamba2, short_conv
from cuca.models.blocks.self_attention import attention, kv_heads, qkv, window

__all__ = [
    "attention",
    "delta_net",
    "experts",
    "feed_forward",
    "gated_ffn",
    "kv_heads",
    "latent_attention",
    "mamba2",
    "qkv",
    "short_conv",
    "squared_relu_ffn",
    "window",
]

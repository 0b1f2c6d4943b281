# The types of the Rust extension, one section for each file of rust/python/src. Checked by stubtest.

# lib.rs

VERSION: str
GRAPH_SCHEMA: int
FEATURES: list[str]

# gguf.rs, tokenizer.rs

# graph.rs, runner.rs

# engine.rs

# devices.rs

# The types of the Rust extension, a section for each file of rust/python/src. stubtest checks it.

# lib.rs

VERSION: str
GRAPH_SCHEMA: int
FEATURES: list[str]

# gguf.rs, tokenizer.rs

# graph.rs, runner.rs

# engine.rs

# devices.rs

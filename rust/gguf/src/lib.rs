//! The mapped GGUF reader, which trusts nothing that it reads, and the tokenizers that files describe.

mod cursor;
mod file;
mod header;
pub mod limits;
mod mapping;
mod mistakes;
#[cfg(unix)]
mod sigbus;
mod tokenizer;
mod value;

pub use file::{Gguf, Role, Tensor};
pub use header::{Entry, Header};
pub use tokenizer::{Kind, Poll, Tokenizer};
pub use value::{Array, Metadata, Value};

/// What is wrong with a file, worded to follow its name: "model.gguf is incomplete: ...".
type Checked<T> = Result<T, String>;

/// A name from a file, made safe and short enough for a message.
fn quoted(name: &str) -> String {
    let shown: String = name.chars().take(100).flat_map(char::escape_debug).collect();
    format!("`{shown}`")
}

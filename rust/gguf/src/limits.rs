//! The most that a file may declare: each far above any published model. docs/limits.md lists them.

/// Bytes before the tensor data.
pub const HEADER_BYTES: u64 = 1 << 28;
pub const KEYS: u64 = 1 << 16;
/// Bytes in the name of a key or tensor.
pub const NAME_BYTES: u64 = 1 << 10;
pub const STRING_BYTES: u64 = 1 << 26;
/// Items in all of a file's arrays together.
pub const ARRAY_ITEMS: u64 = 1 << 24;
/// In all shards together.
pub const TENSORS: u64 = 1 << 18;
pub const DIMENSIONS: u64 = 4;
/// Items along one dimension.
pub const EXTENT: u64 = 1 << 31;
/// Bytes in one tensor, and the largest offset of one.
pub const TENSOR_BYTES: u64 = 1 << 44;
pub const ALIGNMENT: u64 = 1 << 21;
pub const SHARDS: u64 = 1 << 12;
pub const TOKENS: u64 = 1 << 22;
pub const TOKEN_BYTES: u64 = 1 << 12;
/// Bytes in all control and user-defined tokens together.
pub const SPECIAL_TOKEN_BYTES: u64 = 1 << 22;
/// Bytes in one text to encode.
pub const TEXT_BYTES: usize = 1 << 28;
/// Characters in a stretch of text that has to be merged as one, at some 40 bytes of memory for each.
pub const RUN_CHARACTERS: usize = 1 << 21;

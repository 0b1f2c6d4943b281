//! Attention on the matrix instructions of Ampere and later cards, with the scores in registers.
//!
//! A *query* is one head of one token. Those of a K/V head are listed token by token, so that one
//! tile of keys serves the whole group. A plane has 16 of them, and lane `4g + c` holds, for queries
//! `g` and `g + 8` (its two *sides*), columns `2c` and `2c + 1` of every 8 scores or sums.

pub mod decode_mma;
mod flash_mma;
mod flash_wgmma;
mod launch;
pub mod prefill;
mod softmax;
mod staging;

pub use launch::cascades;

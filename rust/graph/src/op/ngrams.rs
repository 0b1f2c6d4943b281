//! Embeddings of a token together with those before it.

use serde::Deserialize;

use crate::check::{Verdict, Walk, entry, require};
use crate::*;

/// One row of the table for each head, side by side. The table is far larger than any memory that
/// a device has, so it stays in the file, and the host reads the few rows that a step needs.
///
/// A head hashes the last `length` tokens: the exclusive or of `token[t - i] * multipliers[i]`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Ngrams {
    pub table: WeightId,
    pub multipliers: Vec<u64>,
    pub heads: Vec<NgramHead>,
    /// The token that ends a text. It stands for all that lies before it, or before the sequence.
    pub separator: u32,
    /// The token that stands for a given embedding.
    pub given: u32,
}

/// Its row is `start + hash % rows`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct NgramHead {
    pub length: usize,
    pub start: usize,
    pub rows: usize,
}

impl Ngrams {
    /// The table's rows, [tokens, heads]. `ids` are the step's tokens, with the sampled ones known.
    pub fn rows(&self, step: &Step, ids: &[u32]) -> Vec<u32> {
        let mut tokens = step.tokens.iter().zip(ids);
        let mut rows = Vec::with_capacity(ids.len() * self.heads.len());
        for span in &step.spans {
            // The latest token comes first.
            let mut window = [self.separator; HISTORY + 1];
            let mut push = |id: u32| {
                if window[0] == self.separator {
                    window.fill(self.separator);
                }
                window.rotate_right(1);
                window[0] = id;
                window
            };
            for id in &span.before {
                push(id.unwrap_or(self.given));
            }
            for (token, &id) in tokens.by_ref().take(span.len) {
                let window = push(if matches!(token, Token::Given(_)) { self.given } else { id });
                rows.extend(self.heads.iter().map(|head| {
                    let parts = window.iter().zip(&self.multipliers).take(head.length);
                    let hash = parts.fold(0, |hash, (&id, by)| hash ^ by.wrapping_mul(id.into()));
                    (head.start as u64 + hash % head.rows as u64) as u32
                }));
            }
        }
        rows
    }

    pub(super) fn needs(&self) -> Needs {
        Needs {
            rows: Some(Rows::Tokens),
            reads_tokens: true,
            hashed: Some(self.table),
            ..Needs::default()
        }
    }

    pub(super) fn check(&self, walk: &Walk) -> Verdict<usize> {
        let table = entry("weight", &walk.graph.weights, self.table)?;
        let longest = self.multipliers.len().min(HISTORY + 1);
        for &NgramHead { length, start, rows } in &self.heads {
            require!((1..=longest).contains(&length), "it cannot hash {length} tokens");
            let inside = rows > 0 && start.saturating_add(rows) <= table.rows;
            require!(inside, "`{}` has no {rows} rows from {start}", table.name);
        }
        Ok(self.heads.len().saturating_mul(table.cols))
    }
}

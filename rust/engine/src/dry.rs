//! DRY, "don't repeat yourself": a penalty on each token that would extend a repeat of earlier text.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Vocabulary;

/// A repeat counts for at most so many tokens past the allowed length, which bounds a draw's work.
const MOST_EXCESS: usize = 128;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dry {
    /// A token that follows a repeat of `n` tokens loses `multiplier * base ^ (n - allowed_length)`.
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: usize,
    /// How many of the latest tokens are searched.
    pub last_n: usize,
    /// No repeat reaches back over one of these, and a token that holds one is never penalised.
    pub breakers: Vec<String>,
}

/// For each shift from 1 on, how many of the last tokens also stand that much earlier. This is the
/// Z-algorithm, from the end: linear however much the text repeats.
fn repeats(tokens: &[u32]) -> Vec<usize> {
    let back = |distance: usize| tokens[tokens.len() - 1 - distance];
    // Of the matches so far, the one that reaches furthest back covers the distances `start..end`.
    let (mut lengths, mut start, mut end) = (vec![0; tokens.len()], 0, 0);
    for shift in 1..tokens.len() {
        let mut len = if shift < end { lengths[shift - start].min(end - shift) } else { 0 };
        while shift + len < tokens.len() && back(len) == back(shift + len) {
            len += 1;
        }
        if shift + len > end {
            (start, end) = (shift, shift + len);
        }
        lengths[shift] = len;
    }
    lengths
}

impl Dry {
    /// Where in `text` the last breaker ends.
    fn last_break(&self, text: &[u8]) -> Option<usize> {
        let end = |breaker: &String| {
            let start = text.windows(breaker.len().max(1)).rposition(|it| it == breaker.as_bytes());
            start.map(|start| start + breaker.len())
        };
        self.breakers.iter().filter_map(end).max()
    }

    /// How many of the last tokens, up to `most`, lie wholly after the last breaker.
    fn unbroken(&self, tokens: &[u32], most: usize, vocabulary: &dyn Vocabulary) -> usize {
        // A breaker that ends within those may begin before them.
        let before = self.breakers.iter().map(String::len).max().unwrap_or(0);
        let latest = &tokens[tokens.len().saturating_sub(most + before)..];
        let spelled = || latest.iter().map(|&token| vocabulary.bytes(token));
        let text = spelled().collect::<Vec<_>>().concat();
        let mut after = Some(text.len() - self.last_break(&text).unwrap_or(0));
        let fits = |bytes: &&[u8]| {
            after = after.and_then(|left| left.checked_sub(bytes.len()));
            after.is_some()
        };
        spelled().rev().take(most).take_while(fits).count()
    }

    /// What each token loses as the next after `tokens`, which are the `last_n` at most.
    pub fn penalties(&self, tokens: &[u32], vocabulary: &dyn Vocabulary) -> Vec<(u32, f32)> {
        let (lengths, allowed) = (repeats(tokens), self.allowed_length);
        let longest = lengths.iter().max().map_or(0, |&len| len.min(allowed + MOST_EXCESS));
        let most = self.unbroken(tokens, longest, vocabulary);
        let mut followers = BTreeMap::new();
        for (shift, len) in lengths.into_iter().map(|len| len.min(most)).enumerate().skip(1) {
            if len >= allowed {
                let known = followers.entry(tokens[tokens.len() - shift]).or_insert(len);
                *known = len.max(*known);
            }
        }
        followers.retain(|&token, _| self.last_break(vocabulary.bytes(token)).is_none());
        // Finite, so that a token that a grammar forces can still be chosen.
        let penalty =
            |len: usize| (self.multiplier * self.base.powi((len - allowed) as i32)).min(1e9);
        followers.into_iter().map(|(token, len)| (token, penalty(len))).collect()
    }
}

//! Cuts control and user-defined tokens out of a text, the longest first wherever they stand.

use std::collections::BTreeMap;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::vocabulary::{Kind, Vocabulary};
use crate::cursor::within;
use crate::{Checked, limits};

#[derive(Clone)]
pub enum Piece {
    Text(Range<usize>),
    Token(u32),
}

/// The special tokens of one length.
struct Group {
    finder: AhoCorasick,
    ids: Vec<u32>,
}

pub struct Specials {
    /// Longest first.
    groups: Vec<Group>,
    /// Whether tokens swallow the white space after them, as Phi-3's do.
    strips: bool,
}

impl Specials {
    pub fn new(vocabulary: &Vocabulary, strips: bool) -> Checked<Self> {
        let mut by_length = BTreeMap::<usize, Vec<u32>>::new();
        for (id, kind) in (0..).zip(&vocabulary.kinds) {
            let bytes = vocabulary.bytes(id);
            // What is not UTF-8 could match only by cutting a character in two.
            let is_text = || !bytes.is_empty() && str::from_utf8(bytes).is_ok();
            if matches!(kind, Kind::Control | Kind::UserDefined) && is_text() {
                by_length.entry(bytes.len()).or_default().push(id);
            }
        }
        let total = by_length.iter().map(|(length, ids)| (length * ids.len()) as u64).sum();
        within("bytes of special tokens", total, limits::SPECIAL_TOKEN_BYTES)?;
        let group = |ids: Vec<u32>| {
            let tokens = ids.iter().map(|&id| vocabulary.bytes(id));
            let finder =
                AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(tokens);
            Ok(Group {
                finder: finder.map_err(|e| format!("has too many special tokens: {e}"))?,
                ids,
            })
        };
        Ok(Self {
            groups: by_length.into_values().rev().map(group).collect::<Checked<_>>()?,
            strips,
        })
    }

    /// `allowed` says whether the token may be cut out at that place. No text piece is empty.
    pub fn cut(&self, text: &str, allowed: impl Fn(u32, Range<usize>) -> bool) -> Vec<Piece> {
        let nonempty = |range: Range<usize>| (!range.is_empty()).then_some(Piece::Text(range));
        let mut pieces = Vec::from_iter(nonempty(0..text.len()));
        for Group { finder, ids } in &self.groups {
            for piece in std::mem::take(&mut pieces) {
                let Piece::Text(Range { mut start, end }) = piece else {
                    pieces.push(piece);
                    continue;
                };
                let mut from = start;
                while let Some(found) = finder.find(&text.as_bytes()[from..end]) {
                    let (id, place) =
                        (ids[found.pattern()], from + found.start()..from + found.end());
                    if !allowed(id, place.clone()) {
                        from = place.start + 1;
                        continue;
                    }
                    pieces.extend(nonempty(start..place.start));
                    pieces.push(Piece::Token(id));
                    start = place.end;
                    if self.strips && !matches!(&text[place], "<unk>" | "<s>" | "<|endoftext|>") {
                        start = end - text[start..end].trim_start_matches(is_c_space).len();
                    }
                    from = start;
                }
                pieces.extend(nonempty(start..end));
            }
        }
        pieces
    }
}

fn is_c_space(character: char) -> bool {
    matches!(character, ' ' | '\t'..='\r')
}

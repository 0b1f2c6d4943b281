//! BERT's tokenizer: words and punctuation apart, and each word in its longest known pieces.

use cuca_graph::Result;
use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::merge::{Ids, Merger};
use super::spelling::SPACE;
use crate::{Checked, Metadata};

/// A word of more characters is unknown.
const LONGEST_WORD: usize = 100;
/// Bytes of text that are normalised at a time.
const RUN_BYTES: usize = 1 << 12;

pub struct WordPiece {
    /// The pieces that start a word, without the `▁` that files mark them with, and the others.
    starts: Ids,
    continuations: Ids,
    unknown: u32,
    lowercase: bool,
    strip_accents: bool,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, ids: Ids, unknown: u32) -> Checked<Self> {
        let (mut starts, mut continuations) = (Ids::default(), Ids::default());
        for (token, id) in ids {
            match token.strip_prefix(SPACE.as_bytes()).filter(|rest| !rest.is_empty()) {
                Some(rest) => starts.insert(rest.into(), id),
                None => continuations.insert(token, id),
            };
        }
        let flag = |name| metadata.flag(&format!("tokenizer.ggml.normalizer.{name}"));
        let lowercase = flag("lowercase")?.unwrap_or(true);
        let strip_accents = flag("strip_accents")?.unwrap_or(lowercase);
        Ok(Self { starts, continuations, unknown, lowercase, strip_accents })
    }

    pub fn encode(&self, mut text: &str, work: &mut Merger, out: &mut Vec<u32>) -> Result<()> {
        let mut word = String::new();
        while !text.is_empty() {
            // Normalising never reaches across the start of a printable ASCII character.
            let printable = |&at: &usize| matches!(text.as_bytes()[at], b' '..=b'~');
            let run;
            (run, text) =
                text.split_at((RUN_BYTES..text.len()).find(printable).unwrap_or(text.len()));
            let kept = run.chars().filter(|&character| !is_dropped(character));
            if self.strip_accents && !run.is_ascii() {
                let bare = kept.nfd().filter(|character| !character.is_mark_nonspacing());
                self.words(bare, &mut word, work, out)?;
            } else {
                self.words(kept, &mut word, work, out)?;
            }
        }
        self.end_word(&mut word, out);
        Ok(())
    }

    /// The last word stays in `word`, since the text may go on.
    fn words(
        &self,
        characters: impl Iterator<Item = char>,
        word: &mut String,
        work: &mut Merger,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        for character in characters {
            work.spend(1)?;
            if character.is_whitespace() {
                self.end_word(word, out);
            } else if stands_alone(character) {
                self.end_word(word, out);
                word.push(character);
                self.end_word(word, out);
            } else if !self.lowercase {
                word.push(character);
            } else if character.is_ascii() {
                word.push(character.to_ascii_lowercase());
            } else {
                word.extend(character.to_lowercase());
            }
        }
        Ok(())
    }

    fn end_word(&self, word: &mut String, out: &mut Vec<u32>) {
        let before = out.len();
        if self.pieces(word, out).is_none() {
            out.truncate(before);
            out.push(self.unknown);
        }
        word.clear();
    }

    /// `None` if some part of the word has no piece.
    fn pieces(&self, mut word: &str, out: &mut Vec<u32>) -> Option<()> {
        if word.len() > LONGEST_WORD && word.chars().nth(LONGEST_WORD).is_some() {
            return None;
        }
        let mut known = &self.starts;
        while !word.is_empty() {
            let mut ends = (1..=word.len()).rev().filter(|&end| word.is_char_boundary(end));
            let (end, &id) =
                ends.find_map(|end| Some((end, known.get(&word.as_bytes()[..end])?)))?;
            out.push(id);
            (word, known) = (&word[end..], &self.continuations);
        }
        Some(())
    }
}

/// Control, format and private characters, and U+FFFD.
fn is_dropped(character: char) -> bool {
    match character {
        '\t' | '\n' | '\r' | ' '..='~' => false,
        _ => character == char::REPLACEMENT_CHARACTER || character.is_other(),
    }
}

/// Punctuation, and the Han ideographs as Hugging Face's tokenizer delimits them.
fn stands_alone(character: char) -> bool {
    match u32::from(character) {
        0..0x80 => character.is_ascii_punctuation(),
        0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF => true,
        0x20000..=0x2A6DF | 0x2A700..=0x2B81F | 0x2B920..=0x2CEAF | 0x2F800..=0x2FA1F => true,
        _ => character.is_punctuation(),
    }
}

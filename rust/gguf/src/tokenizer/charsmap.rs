//! SentencePiece's precompiled normaliser: a trie from byte strings to their replacements.

use cuca_graph::Result;
use unicode_segmentation::UnicodeSegmentation;

use super::merge::Merger;
use crate::Checked;

/// Hugging Face's tokenizer, which models are trained with, looks up a shorter grapheme as a whole.
const WHOLE_BYTES: usize = 6;

#[derive(Default)]
pub struct CharsMap {
    /// A double array, as the Darts library lays it out.
    units: Vec<u32>,
    /// Each ends in a zero.
    replacements: String,
}

impl CharsMap {
    /// `bytes` are the trie's size, the trie and the replacements. No bytes change nothing.
    pub fn read(bytes: &[u8]) -> Checked<Self> {
        let parts = || {
            let (size, rest) = bytes.split_first_chunk()?;
            let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            let units = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
            Some(Self { units, replacements: str::from_utf8(replacements).ok()?.into() })
        };
        let read = if bytes.is_empty() { Some(Self::default()) } else { parts() };
        read.ok_or_else(|| {
            "is damaged: `tokenizer.ggml.precompiled_charsmap` is no such map".into()
        })
    }

    pub fn normalize(&self, text: &str, work: &mut Merger) -> Result<String> {
        let mut out = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            work.spend(grapheme.len())?;
            match (grapheme.len() < WHOLE_BYTES).then(|| self.replacement(grapheme)).flatten() {
                Some(replacement) => out.push_str(replacement),
                None => grapheme.split_inclusive(|_| true).for_each(|character| {
                    out.push_str(self.replacement(character).unwrap_or(character));
                }),
            }
        }
        Ok(out)
    }

    /// That of the shortest key that `text` starts with.
    fn replacement(&self, text: &str) -> Option<&str> {
        // A unit has its byte in bits 0 to 7, whether a key ends there in bit 8, and in the rest
        // the offset of its children. Bit 31 marks a unit that holds a value instead.
        const VALUE: u32 = 1 << 31;
        let offset = |unit: u32| ((unit >> 10) << ((unit & 1 << 9) >> 6)) as usize;
        let mut place = offset(*self.units.first()?);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            place ^= usize::from(byte);
            let unit =
                *self.units.get(place).filter(|&unit| unit & (VALUE | 0xFF) == byte.into())?;
            place ^= offset(unit);
            if unit & 1 << 8 != 0 {
                let start = (self.units.get(place)? & !VALUE) as usize;
                return self.replacements.get(start..)?.split('\0').next();
            }
        }
        None
    }
}

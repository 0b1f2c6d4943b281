//! SentencePiece's Unigram model: of all ways to cut a word into tokens, the likeliest.

use cuca_graph::{Error, Result};

use super::charsmap::CharsMap;
use super::merge::{Ids, Merger};
use super::spelling::SPACE;
use crate::limits::RUN_CHARACTERS;
use crate::{Checked, Metadata};

/// How much less likely than any token an unknown character is, as a logarithm.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    ids: Ids,
    /// Each token's log-probability.
    scores: Vec<f32>,
    /// Bytes in the longest token.
    longest: usize,
    unknown: u32,
    unknown_score: f64,
    charsmap: CharsMap,
    space_prefix: bool,
    /// Whether a run of white space counts as one space, and as none at either end.
    collapses_spaces: bool,
}

/// The best way to spell a word up to some byte.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    /// Its last token, and the byte at which that starts.
    id: u32,
    start: usize,
}

impl Unigram {
    pub fn new(metadata: &Metadata, ids: Ids, scores: Vec<f32>, unknown: u32) -> Checked<Self> {
        let flag = |name| metadata.flag(&format!("tokenizer.ggml.{name}"));
        let charsmap = metadata.bytes("tokenizer.ggml.precompiled_charsmap")?;
        Ok(Self {
            longest: ids.keys().map(|token| token.len()).max().unwrap_or(0),
            unknown_score: f64::from(scores.iter().copied().fold(0.0, f32::min)) - UNKNOWN_PENALTY,
            charsmap: CharsMap::read(charsmap.unwrap_or_default())?,
            space_prefix: flag("add_space_prefix")?.unwrap_or(true),
            collapses_spaces: flag("remove_extra_whitespaces")?.unwrap_or(false),
            ids,
            scores,
            unknown,
        })
    }

    pub fn encode(&self, text: &str, work: &mut Merger, out: &mut Vec<u32>) -> Result<()> {
        let text = self.charsmap.normalize(text, work)?;
        let separates = |character: char| {
            character == ' ' || self.collapses_spaces && character.is_whitespace()
        };
        let (mut word, mut paths) = (String::new(), Vec::new());
        for (index, part) in text.split(separates).enumerate() {
            if part.is_empty() && (index == 0 || self.collapses_spaces) {
                continue;
            }
            if part.chars().nth(RUN_CHARACTERS).is_some() {
                let problem = format!("the text has a word of over {RUN_CHARACTERS} characters");
                return Err(Error::Config(problem));
            }
            word.clear();
            if (index > 0 || self.space_prefix) && !part.starts_with(SPACE) {
                word.push_str(SPACE);
            }
            word.push_str(part);
            self.encode_word(&word, &mut paths, work, out)?;
        }
        Ok(())
    }

    /// Viterbi's algorithm. A run of unknown characters is one token.
    fn encode_word(
        &self,
        word: &str,
        paths: &mut Vec<Option<Path>>,
        work: &mut Merger,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        paths.clear();
        paths.resize(word.len() + 1, None);
        for (start, first) in word.char_indices() {
            let (before, next) = (paths[start].map_or(0.0, |path| path.score), first.len_utf8());
            let ends = start + next..=word.len().min(start + self.longest.max(next));
            work.spend(ends.end() - start)?;
            for end in ends.filter(|&end| word.is_char_boundary(end)) {
                let (id, score) = match self.ids.get(&word.as_bytes()[start..end]) {
                    Some(&id) => (id, before + f64::from(self.scores[id as usize])),
                    None if end == start + next => (self.unknown, before + self.unknown_score),
                    None => continue,
                };
                if paths[end].is_none_or(|best| score > best.score) {
                    paths[end] = Some(Path { score, id, start });
                }
            }
        }
        let (first, mut end) = (out.len(), word.len());
        while let Some(Path { id, start, .. }) = paths[end] {
            if id != self.unknown || out[first..].last() != Some(&id) {
                out.push(id);
            }
            end = start;
        }
        out[first..].reverse();
        Ok(())
    }
}

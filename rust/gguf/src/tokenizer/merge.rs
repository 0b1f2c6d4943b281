//! Byte-pair merging, which three of the tokenizer models are. They differ in how pairs are ranked.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cuca_graph::{Error, Result};

use super::Poll;
use crate::limits::RUN_CHARACTERS;

/// A longer word is merged in pieces where it can be, which bounds the memory.
const PIECE_BYTES: usize = 1 << 12;
/// How many symbols are made or merged between two polls: a few milliseconds' worth.
const POLL_EVERY: usize = 1 << 15;

pub type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
/// From a token's spelling to its id.
pub type Ids = Map<Box<[u8]>, u32>;

pub enum Ranks {
    /// SentencePiece: any pair that spells a token merges. Each token's rank, by falling score.
    Scores(Vec<u32>),
    /// From the id that a pair spells, and the bytes of its left half, to its place in the list.
    Merges(Map<(u32, u32), u32>),
}

impl Ranks {
    pub fn from_scores(scores: &[f32]) -> Self {
        // Floats of one sign are ordered as their bits are. Adding zero turns -0 into 0.
        let rank = |score: &f32| match (score + 0.0).to_bits() {
            bits if bits >> 31 == 1 => bits,
            bits => !bits & (u32::MAX >> 1),
        };
        Self::Scores(scores.iter().map(rank).collect())
    }

    /// Merges are written `left right`. One that makes no token can never apply.
    pub fn from_merges(merges: &[&[u8]], ids: &Ids) -> Self {
        let mut pairs = Map::with_capacity_and_hasher(merges.len(), Default::default());
        let mut joined = Vec::new();
        for (rank, merge) in merges.iter().enumerate() {
            let Some(gap) = (1..merge.len()).find(|&at| merge[at] == b' ') else { continue };
            joined.clear();
            joined.extend_from_slice(&merge[..gap]);
            joined.extend_from_slice(&merge[gap + 1..]);
            if let Some(&id) = ids.get(&joined[..]) {
                pairs.entry((id, gap as u32)).or_insert(rank as u32);
            }
        }
        Self::Merges(pairs)
    }
}

/// For each two bytes, whether any token has them side by side. If none has, no merge spans them.
pub struct Neighbours(Vec<bool>);

impl Neighbours {
    pub fn new(ids: &Ids) -> Self {
        let mut joined = vec![false; 1 << 16];
        ids.keys()
            .flat_map(|token| token.windows(2))
            .for_each(|pair| joined[Self::index(pair)] = true);
        Self(joined)
    }

    fn index(pair: &[u8]) -> usize {
        usize::from(pair[0]) << 8 | usize::from(pair[1])
    }

    /// The length of a start of `word` that merges the same on its own.
    fn piece(&self, word: &str) -> usize {
        let parts = |&at: &usize| {
            word.is_char_boundary(at) && !self.0[Self::index(&word.as_bytes()[at - 1..])]
        };
        (PIECE_BYTES..word.len()).find(parts).unwrap_or(word.len())
    }
}

/// Bytes `start..end` of a word; empty once it has been merged into its left neighbour.
#[derive(Clone, Copy)]
struct Symbol {
    start: u32,
    end: u32,
    previous: u32,
    next: u32,
    id: Option<u32>,
}

/// The least is merged first: the lowest rank, and of those the leftmost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: u32,
    left: u32,
    /// Where the pair ended when it was queued; if that has moved, the pair is gone.
    end: u32,
    id: u32,
}

/// A token, or the bytes of a character that has none.
pub type Merged<'a> = std::result::Result<u32, &'a [u8]>;

/// Merges word after word in O(n log n), keeping its buffers between them.
pub struct Merger<'a> {
    ids: &'a Ids,
    ranks: &'a Ranks,
    neighbours: &'a Neighbours,
    poll: Poll<'a>,
    /// Symbols made or merged since the last poll.
    work: usize,
    symbols: Vec<Symbol>,
    queue: BinaryHeap<Reverse<Candidate>>,
}

impl<'a> Merger<'a> {
    pub fn new(ids: &'a Ids, ranks: &'a Ranks, neighbours: &'a Neighbours, poll: Poll<'a>) -> Self {
        Self {
            ids,
            ranks,
            neighbours,
            poll,
            work: 0,
            symbols: Vec::new(),
            queue: BinaryHeap::new(),
        }
    }

    /// Counts work done, and polls now and then.
    pub fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        if self.work >= POLL_EVERY {
            self.work = 0;
            (self.poll)()?;
        }
        Ok(())
    }

    /// Calls `emit` with each token of a spelled word, or with a character that has none.
    pub fn merge(&mut self, mut word: &str, mut emit: impl FnMut(Merged)) -> Result<()> {
        while !word.is_empty() {
            let (piece, rest) = word.split_at(self.neighbours.piece(word));
            if piece.len() > RUN_CHARACTERS && piece.chars().count() > RUN_CHARACTERS {
                return Err(Error::Config(format!(
                    "the text has a run with no break between tokens that is over the limit of \
                     {RUN_CHARACTERS} characters"
                )));
            }
            self.merge_piece(piece, &mut emit)?;
            word = rest;
        }
        Ok(())
    }

    fn merge_piece(&mut self, word: &str, emit: &mut impl FnMut(Merged)) -> Result<()> {
        let bytes = word.as_bytes();
        self.symbols.clear();
        self.symbols.extend(word.char_indices().zip(0u32..).map(|((start, character), index)| {
            let end = start + character.len_utf8();
            let id = self.ids.get(&bytes[start..end]).copied();
            let (previous, next) = (index.wrapping_sub(1), index + 1);
            Symbol { start: start as u32, end: end as u32, previous, next, id }
        }));
        (0..self.symbols.len() as u32).for_each(|left| self.offer(left, bytes));

        while let Some(Reverse(pair)) = self.queue.pop() {
            self.spend(1)?;
            let Some((left, right)) = self.pair(pair.left) else { continue };
            if left.start == left.end || right.end != pair.end {
                continue;
            }
            self.symbols[left.next as usize].end = right.start;
            self.symbols[pair.left as usize] =
                Symbol { end: right.end, next: right.next, id: Some(pair.id), ..left };
            if let Some(after) = self.symbols.get_mut(right.next as usize) {
                after.previous = pair.left;
            }
            self.offer(left.previous, bytes);
            self.offer(pair.left, bytes);
        }
        for symbol in self.symbols.iter().filter(|symbol| symbol.start < symbol.end) {
            emit(symbol.id.ok_or(&bytes[symbol.start as usize..symbol.end as usize]));
        }
        Ok(())
    }

    fn pair(&self, left: u32) -> Option<(Symbol, Symbol)> {
        let left = *self.symbols.get(left as usize)?;
        Some((left, *self.symbols.get(left.next as usize)?))
    }

    /// Queues the symbol at `index` with its right neighbour, if they can merge.
    fn offer(&mut self, index: u32, word: &[u8]) {
        let Some((left, right)) = self.pair(index) else { return };
        let Some(&id) = self.ids.get(&word[left.start as usize..right.end as usize]) else {
            return;
        };
        let rank = match self.ranks {
            Ranks::Scores(ranks) => ranks.get(id as usize),
            Ranks::Merges(pairs) => pairs.get(&(id, left.end - left.start)),
        };
        if let Some(&rank) = rank {
            self.queue.push(Reverse(Candidate { rank, left: index, end: right.end, id }));
        }
    }
}

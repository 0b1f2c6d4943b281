//! What the prefix cache knows a sequence by.
//!
//! Each whole page has a hash of its own tokens and of the hash before it, so one hash stands for
//! a whole prefix. The chain starts from the scope and the adapter. It is SHA-256, for which nobody
//! can find a collision: with a weaker hash, one client could be served another's K/V.

use std::ops::Range;
use std::sync::Arc;

use cuca_graph::PAGE;
use sha2::{Digest as _, Sha256};

use crate::Placed;

pub type Digest = [u8; 32];

/// Who may find what a sequence has computed.
pub enum Scope<'a> {
    /// Sequences with the same name.
    Named(&'a str),
    /// Only the sequence with this id, after it was preempted.
    Private(u64),
}

/// What stands at one position.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Symbol {
    id: u32,
    /// Where media starts: the hash of all of it.
    media: Option<Arc<Digest>>,
}

/// A prefix of a sequence: some whole pages, then from 1 to [`PAGE`] positions. In their order, the
/// prefixes that have most in common are neighbours.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    whole_pages: Digest,
    /// K/V of the two kinds of LongRoPE never mix.
    long_rope: bool,
    last_page: Vec<Symbol>,
}

impl Key {
    /// Positions in the last page.
    pub fn len(&self) -> usize {
        self.last_page.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.last_page.truncate(len);
    }

    /// How much of their last page two prefixes share; 0 if they differ before it.
    pub fn common(&self, other: &Self) -> usize {
        if (self.whole_pages, self.long_rope) != (other.whole_pages, other.long_rope) {
            return 0;
        }
        self.last_page.iter().zip(&other.last_page).take_while(|(a, b)| a == b).count()
    }
}

/// A sequence's prompt and its reply so far.
pub struct Tokens {
    ids: Vec<u32>,
    /// In order, and apart.
    media: Vec<Placed>,
    /// `hashes[n]` stands for the first `n` pages.
    hashes: Vec<Digest>,
}

impl Tokens {
    pub fn new(ids: Vec<u32>, media: Vec<Placed>, scope: Scope, adapter: usize) -> Self {
        let hasher = Sha256::new_with_prefix(b"root").chain_update(adapter.to_le_bytes());
        let hasher = match scope {
            Scope::Named(name) => hasher.chain_update([0]).chain_update(name),
            Scope::Private(id) => hasher.chain_update([1]).chain_update(id.to_le_bytes()),
        };
        let mut tokens = Self { ids, media, hashes: vec![hasher.finalize().into()] };
        tokens.hash_whole_pages();
        tokens
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn media(&self) -> &[Placed] {
        &self.media
    }

    pub fn push(&mut self, id: u32) {
        self.ids.push(id);
        self.hash_whole_pages();
    }

    fn hash_whole_pages(&mut self) {
        for pages in self.hashes.len()..=self.len() / PAGE {
            let key = self.key(pages * PAGE, false);
            let mut hasher = Sha256::new_with_prefix(b"page").chain_update(key.whole_pages);
            for Symbol { id, media } in key.last_page {
                hasher.update(id.to_le_bytes());
                hasher.update([u8::from(media.is_some())]);
                media.inspect(|digest| hasher.update(**digest));
            }
            self.hashes.push(hasher.finalize().into());
        }
    }

    /// Of the first `len` tokens, which are at least one.
    pub fn key(&self, len: usize, long_rope: bool) -> Key {
        let page = (len - 1) / PAGE;
        let own = page * PAGE..len;
        let symbols = self.ids[own.clone()].iter().map(|&id| Symbol { id, media: None });
        let mut last_page: Vec<_> = symbols.collect();
        for placed in self.media.iter().filter(|placed| own.contains(&placed.start)) {
            last_page[placed.start - own.start].media = placed.digest();
        }
        Key { whole_pages: self.hashes[page], long_rope, last_page }
    }

    /// The length of the prefix that the two share, up to `most`.
    pub fn common(&self, other: &Self, most: usize) -> usize {
        let most = most.min(self.len()).min(other.len());
        let pairs = self.hashes.iter().zip(&other.hashes).skip(1).take(most / PAGE);
        let whole = PAGE * pairs.take_while(|(ours, theirs)| ours == theirs).count();
        let end = most.min(whole + PAGE);
        if end == whole {
            whole
        } else {
            whole + self.key(end, false).common(&other.key(end, false))
        }
    }

    /// The positions of each run of rows that see each other.
    pub fn unsplittable(&self) -> impl Iterator<Item = Range<usize>> {
        self.media.iter().filter(|placed| placed.both_ways()).map(Placed::positions)
    }

    /// The longest prefix, of at most `len` tokens, that splits no such run.
    pub fn boundary(&self, len: usize) -> usize {
        self.unsplittable().find(|run| run.contains(&len)).map_or(len, |run| run.start)
    }
}

//! The prefix cache: pages and recurrent snapshots that outlast their sequence, until their memory
//! is wanted.
//!
//! To go on from a length, a sequence needs every full page before it, the windowed pages that the
//! next token sees, and the snapshot at exactly that length. Each pool evicts on its own:
//! - full pages least recently used first, and of one sequence the last page first;
//! - windowed pages likewise, but first the spare ones, which are near no checkpoint;
//! - snapshots least recently used first.

use cuca_graph::PAGE;

use super::index::Match;
use super::key::Key;
use super::{FULL, Memory, SLOTS, State, Table, Tokens, WINDOWED};

/// A shorter prefix is quicker to compute than its page is to copy.
const SHORTEST: usize = 4;

/// The keys of the pages from `first` on that hold the first `len` tokens, each with its number.
fn keys(
    tokens: &Tokens,
    first: usize,
    len: usize,
    long_rope: bool,
) -> impl DoubleEndedIterator<Item = (usize, Key)> {
    let key = move |page: usize| (page, tokens.key(len.min((page + 1) * PAGE), long_rope));
    (first..len.div_ceil(PAGE)).map(key)
}

impl Memory {
    /// The longest cached state for at most `most` of `tokens`. Also gives the longest prefix that
    /// has full pages, which a missing snapshot or window may make the longer of the two.
    pub fn find(&mut self, tokens: &Tokens, most: usize, long_rope: bool) -> (State, usize) {
        let (mut pages, mut seen) = (vec![], 0);
        for (page, key) in keys(tokens, 0, most, long_rope) {
            let found = self.cached[FULL].longest(&key).filter(|_| seen == page * PAGE);
            let Some(found) = found else { break };
            pages.push(found.item);
            seen += found.len;
        }
        let reach = if self.layout.paged { seen } else { most };
        let ends = keys(tokens, 0, reach, long_rope).rev().flat_map(|(page, key)| {
            let ends = self.ends_within(key).into_iter();
            ends.map(move |(len, slot)| (tokens.boundary(page * PAGE + len), slot))
        });
        let found = ends
            .take_while(|&(len, _)| len >= SHORTEST)
            .find_map(|(len, slot)| Some((len, slot, self.window(tokens, len, long_rope)?)));
        let mut state = State { long_rope, ..State::default() };
        if let Some((len, slot, window)) = found {
            pages.truncate(len.div_ceil(PAGE));
            state.tables = [Table { pages, ..Table::default() }, window];
            for (pool, table) in self.pools.iter_mut().zip(&mut state.tables) {
                table.borrowed = !len.is_multiple_of(PAGE);
                pool.hold(&table.pages[table.first..]);
            }
            self.pools[SLOTS].hold(slot.as_slice());
            (state.len, state.slot) = (len, slot);
            self.keep(tokens, len, long_rope);
        }
        (state, tokens.boundary(seen))
    }

    /// Where in the last page of `key` a state may end, longest first, each with its snapshot.
    fn ends_within(&self, key: Key) -> Vec<(usize, Option<u32>)> {
        if self.layout.recurrent {
            let snapshots = self.cached[SLOTS].prefixes(key).into_iter();
            return snapshots.map(|found| (found.len, Some(found.item))).collect();
        }
        let len = match self.layout.window {
            Some(_) => self.cached[WINDOWED].longest(&key).map(|found| found.len),
            None => self.layout.paged.then_some(key.len()),
        };
        Vec::from_iter(len.map(|len| (len, None)))
    }

    /// The cached page that holds all of the last page of `key`, and perhaps more.
    fn covering(&self, pool: usize, key: &Key) -> Option<Match> {
        self.cached[pool].longest(key).filter(|found| found.len == key.len())
    }

    /// The windowed pages that the token after the first `len` sees, if all of them are cached.
    fn window(&self, tokens: &Tokens, len: usize, long_rope: bool) -> Option<Table> {
        if self.layout.window.is_none() {
            return Some(Table::default());
        }
        let first = self.layout.first_visible_page(len);
        let seen = keys(tokens, first, len, long_rope);
        let seen = seen.map(|(_, key)| Some(self.covering(WINDOWED, &key)?.item));
        let pages = std::iter::repeat_n(Some(0), first).chain(seen).collect::<Option<_>>()?;
        Some(Table { pages, first, borrowed: false })
    }

    /// Caches the pages that `state` has for the first `len` of `tokens`.
    pub fn cache_pages(&mut self, tokens: &Tokens, state: &State, len: usize) {
        let [full, windowed] = &state.tables;
        if self.layout.paged {
            for (page, key) in keys(tokens, 0, len, state.long_rope).rev() {
                self.cache_page(FULL, key, full.pages[page]);
            }
        }
        if self.layout.window.is_some() {
            for (page, key) in keys(tokens, windowed.first, len, state.long_rope) {
                self.cache_page(WINDOWED, key, windowed.pages[page]);
            }
        }
    }

    fn cache_page(&mut self, pool: usize, key: Key, page: u32) {
        let mut kept = pool == FULL;
        if let Some(found) = self.covering(pool, &key) {
            if kept {
                self.cached[pool].keep(found.key);
            }
            return;
        }
        self.pools[pool].hold(&[page]);
        // It takes the place of the pages that hold only its start.
        for shorter in self.cached[pool].prefixes(key.clone()) {
            kept |= self.cached[pool].remove(&shorter.key).is_some_and(|(_, kept)| kept);
            self.pools[pool].release(&[shorter.item]);
        }
        self.cached[pool].insert(key.into(), page, kept);
    }

    /// Caches all that a sequence needs to go on from where `state` is.
    pub fn checkpoint(&mut self, tokens: &Tokens, state: &State) {
        if state.len < SHORTEST {
            return;
        }
        self.cache_pages(tokens, state, state.len);
        // A draft model reads media as text, and so may have stopped where no sequence can start.
        if let Some(slot) = state.slot.filter(|_| tokens.boundary(state.len) == state.len) {
            let key = std::sync::Arc::new(tokens.key(state.len, state.long_rope));
            if !self.cached[SLOTS].keep(key.clone()) {
                self.pools[SLOTS].hold(&[slot]);
                self.cached[SLOTS].insert(key, slot, true);
            }
        }
        self.keep(tokens, state.len, state.long_rope);
    }

    /// Makes the last to go what a prompt that parts from `tokens` at `len` would go on from: the
    /// latest snapshot by then, and the window there, with a page to spare for one that parts sooner.
    pub fn keep(&mut self, tokens: &Tokens, len: usize, long_rope: bool) {
        if self.layout.recurrent {
            let pages = keys(tokens, 0, len, long_rope).rev();
            let latest = pages.flat_map(|(_, key)| self.cached[SLOTS].prefixes(key)).next();
            if let Some(found) = latest {
                self.cached[SLOTS].keep(found.key);
            }
        }
        if self.layout.window.is_some() {
            let first = self.layout.first_visible_page(len.saturating_sub(PAGE));
            for (_, key) in keys(tokens, first, len, long_rope) {
                if let Some(found) = self.cached[WINDOWED].longest(&key) {
                    self.cached[WINDOWED].keep(found.key);
                }
            }
        }
    }

    /// Drops the cache's least wanted hold in `pool`, if it has one. With `spare`, only a spare one.
    pub fn evict(&mut self, pool: usize, spare: bool) -> bool {
        self.cached[pool].evict(spare).map(|item| self.pools[pool].release(&[item])).is_some()
    }
}

//! The prefix cache: states that no sequence needs now, kept until their memory is wanted.

use cuca_graph::PAGE;

use crate::memory::{FULL, Memory, State, WINDOWED};

/// Bounds the time of a search.
const MOST_ENTRIES: usize = 1024;
/// A shorter prefix is quicker to compute than its page is to copy.
const SHORTEST: usize = 4;

pub struct Entry {
    tokens: Vec<u32>,
    state: State,
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    let blocks = a.chunks_exact(PAGE).zip(b.chunks_exact(PAGE));
    let start = PAGE * blocks.take_while(|(a, b)| a == b).count();
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}

impl Memory {
    /// How much of `state` serves a sequence that has its first `common` tokens.
    fn usable(&self, state: &State, common: usize) -> usize {
        let in_window = state.tables[WINDOWED].first <= self.layout.first_visible_page(common);
        if in_window && (common == state.len || !self.layout.recurrent) { common } else { 0 }
    }

    /// The longest state for a prefix of `tokens`, from the cache or from `running` sequences, and
    /// the longest prefix that any of them has in common with `tokens`.
    pub fn find<'a>(
        &mut self,
        tokens: &[u32],
        adapter: usize,
        running: impl Iterator<Item = (&'a [u32], &'a State)>,
    ) -> (State, usize) {
        let mut longest = 0;
        let mut usable = |theirs: &[u32], state: &State| {
            if state.adapter != adapter {
                return 0;
            }
            let common = common_prefix(tokens, &theirs[..state.len]);
            longest = longest.max(common);
            self.usable(state, common)
        };
        let cached = self.entries.iter().map(|entry| usable(&entry.tokens, &entry.state));
        let cached = cached.enumerate().max_by_key(|found| found.1).unwrap_or_default();
        let live = running.map(|(theirs, state)| (state, usable(theirs, state)));
        let state = match live.max_by_key(|found| found.1) {
            Some((state, len)) if len > cached.1 && len >= SHORTEST => {
                Self::share(&mut self.pools, state, len)
            }
            _ if cached.1 >= SHORTEST => {
                let (index, len) = cached;
                let state = Self::share(&mut self.pools, &self.entries[index].state, len);
                // A shared opening is no reason to keep a long conversation that followed it.
                if 2 * len >= self.entries[index].state.len {
                    self.entries[index..].rotate_left(1);
                }
                state
            }
            _ => State::empty(adapter),
        };
        (state, longest)
    }

    /// Caches `state`, which is for a prefix of `tokens`.
    pub fn remember(&mut self, tokens: &[u32], state: &State) {
        let tokens = &tokens[..state.len];
        if tokens.len() < SHORTEST {
            return;
        }
        let state = Self::share(&mut self.pools, state, tokens.len());
        let mut entries = std::mem::take(&mut self.entries);
        let redundant = entries.extract_if(.., |entry| {
            let len = entry.tokens.len();
            entry.state.adapter == state.adapter
                && tokens.starts_with(&entry.tokens)
                && (len == tokens.len() || self.layout.keeps_every_position())
        });
        let redundant: Vec<_> = redundant.collect();
        redundant.into_iter().for_each(|entry| self.release(entry.state));
        if entries.len() >= MOST_ENTRIES {
            self.release(entries.remove(0).state);
        }
        entries.push(Entry { tokens: tokens.to_vec(), state });
        self.entries = entries;
    }

    /// Moves a sequence's state into the cache.
    pub fn retire(&mut self, tokens: &[u32], state: State) {
        self.remember(tokens, &state);
        self.release(state);
    }

    /// Frees a windowed page from far behind the end of an entry, if there is one. The margin lets
    /// a prompt that differs in its last tokens still use the entry.
    pub fn shed_entries(&mut self) {
        let mut entries = std::mem::take(&mut self.entries);
        for entry in &mut entries {
            self.shed(&mut entry.state, PAGE);
            if self.pools[WINDOWED].free() > 0 {
                break;
            }
        }
        self.entries = entries;
    }

    /// Drops the least recently used entry, or only its last page where the rest is still of use.
    /// False if the cache is empty.
    pub fn evict(&mut self, pool: usize) -> bool {
        let Some(oldest) = self.entries.first() else { return false };
        let len = (oldest.state.len - 1) / PAGE * PAGE;
        if pool == FULL && self.usable(&oldest.state, len) > 0 {
            let Entry { tokens, state } = &mut self.entries[0];
            tokens.truncate(len);
            state.len = len;
            for (pool, table) in self.pools.iter_mut().zip(&mut state.tables) {
                pool.release(
                    table.pages.pop().filter(|_| table.pages.len() >= table.first).as_slice(),
                );
                table.first = table.first.min(table.pages.len());
            }
        } else {
            let oldest = self.entries.remove(0);
            self.release(oldest.state);
        }
        true
    }
}

//! One model's K/V pages and recurrent slots: who holds which, and the prefix cache.
//!
//! Holders share freely. Only a sequence that wrote a page's start goes on writing in it; another
//! first copies it, unless it has become the only holder. A shared slot is never written.

mod index;
mod key;
mod pool;
mod prefix;

use cuca_graph::{Limits, PAGE, Pool, Slots, Span};

use self::index::Index;
pub use self::key::{Digest, Scope, Tokens};
use self::pool::Holds;
use crate::Layout;

/// Indexes into [`Memory::pools`].
pub const FULL: usize = 0;
pub const WINDOWED: usize = 1;
pub const SLOTS: usize = 2;

#[derive(Default)]
pub struct Table {
    pub pages: Vec<u32>,
    /// The pages before this index were given back, being behind the window.
    pub first: usize,
    /// Whether another sequence began the last page.
    pub borrowed: bool,
}

/// What a model remembers of the first `len` tokens of a sequence.
#[derive(Default)]
pub struct State {
    pub len: usize,
    /// Whether its keys were turned by LongRoPE's long factors.
    pub long_rope: bool,
    pub tables: [Table; 2],
    slot: Option<u32>,
    /// The length and slot to go back to, if a draft is rejected.
    mark: Option<(usize, Option<u32>)>,
    /// The length of its last span, if that is deferred and not yet kept, and the slot that is to take it.
    deferred: Option<(usize, u32)>,
}

impl State {
    /// Whether its last span waits for [`Memory::keep_deferred`].
    pub fn is_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    /// Over pages that it holds. It has no output row and no slots.
    pub fn span(&self, position: usize, len: usize) -> Span {
        let count = (position + len).div_ceil(PAGE);
        let [pages, windowed_pages] =
            self.tables.each_ref().map(|table| table.pages.iter().take(count).copied().collect());
        Span { position, len, pages, windowed_pages, long_rope: self.long_rope, ..Span::default() }
    }
}

/// What a span needs.
#[derive(Clone, Copy, Default)]
pub struct Growth {
    pub len: usize,
    pub output_rows: usize,
    /// It holds guesses, so [`Memory::settle`] may have to undo it.
    pub tentative: bool,
}

pub struct Memory {
    pub layout: Layout,
    pub pools: [Holds; 3],
    /// The prefix cache, which holds each page and slot that it lists.
    cached: [Index; 3],
    /// Pages to copy before the next step.
    pub copies: Vec<(Pool, u32, u32)>,
}

impl Memory {
    pub fn new(layout: Layout, limits: &Limits) -> Self {
        let pools = [limits.pages, limits.windowed_pages, limits.slots].map(Holds::new);
        Self { layout, pools, cached: Default::default(), copies: vec![] }
    }

    pub fn release(&mut self, mut state: State) {
        self.drop_deferred(&mut state);
        for (pool, table) in self.pools.iter_mut().zip(&state.tables) {
            pool.release(&table.pages[table.first..]);
        }
        self.pools[SLOTS].release(state.slot.as_slice());
        self.pools[SLOTS].release(state.mark.and_then(|mark| mark.1).as_slice());
    }

    /// Gives back the windowed pages that no further token can see, even if the last so many
    /// `guesses` are taken back.
    pub fn shed(&mut self, state: &mut State, guesses: usize) {
        let table = &mut state.tables[WINDOWED];
        let first = self.layout.first_visible_page(state.len - guesses);
        if first > table.first {
            self.pools[WINDOWED].release(&table.pages[table.first..first]);
            table.first = first;
        }
    }

    /// Makes room for a span, at the cost of cached prefixes if `evict`. Each span that it gives
    /// must go to [`Self::advance`]. Where it fails, `state` keeps the pages that it got so far.
    pub fn grow(&mut self, state: &mut State, growth: Growth, evict: bool) -> Option<Span> {
        self.reserve(state, state.len + growth.len, evict)?;
        let mut slots = Slots::default();
        if self.layout.recurrent {
            let reusable = state.slot.filter(|_| !growth.tentative);
            slots = Slots { from: state.slot, to: self.claim(SLOTS, reusable, evict)? };
        }
        Some(Span { output_rows: growth.output_rows, slots, ..state.span(state.len, growth.len) })
    }

    /// Gives `state` pages of its own to write in, up to `len` tokens.
    pub fn reserve(&mut self, state: &mut State, len: usize, evict: bool) -> Option<()> {
        let used = [self.layout.paged, self.layout.window.is_some()];
        for (pool, table) in state.tables.iter_mut().enumerate().filter(|(pool, _)| used[*pool]) {
            if let (true, Some(last)) = (table.borrowed, table.pages.last_mut()) {
                let own = self.claim(pool, Some(*last), evict)?;
                if own != *last {
                    self.copies.push(([Pool::Full, Pool::Windowed][pool], *last, own));
                    self.pools[pool].release(&[std::mem::replace(last, own)]);
                }
            }
            table.borrowed = false;
            while table.pages.len() * PAGE < len {
                table.pages.push(self.claim(pool, None, evict)?);
            }
        }
        Some(())
    }

    /// Something to write in: `held` if nobody else holds it, else a free one.
    fn claim(&mut self, pool: usize, held: Option<u32>, evict: bool) -> Option<u32> {
        loop {
            let own = held.filter(|&item| !self.pools[pool].is_shared(item));
            let found = own.or_else(|| self.pools[pool].take());
            if found.is_some() || !self.evict(pool, !evict) {
                return found;
            }
        }
    }

    /// Records that `span` was given to the backend.
    pub fn advance(&mut self, state: &mut State, span: &Span, tentative: bool) {
        if span.deferred {
            state.deferred = Some((span.len, span.slots.to));
        } else if self.layout.recurrent {
            let old = state.slot.replace(span.slots.to);
            if tentative {
                state.mark = Some((state.len, old));
            } else if old != state.slot {
                self.pools[SLOTS].release(old.as_slice());
            }
        }
        state.len += span.len;
    }

    /// Records that the backend was told to keep the deferred span of `state`.
    pub fn keep_deferred(&mut self, state: &mut State) {
        if let Some((_, to)) = state.deferred.take() {
            let old = state.slot.replace(to).filter(|&old| old != to);
            self.pools[SLOTS].release(old.as_slice());
        }
    }

    /// Takes back a deferred span that will never be kept.
    fn drop_deferred(&mut self, state: &mut State) {
        if let Some((len, to)) = state.deferred.take() {
            state.len -= len;
            let unused = Some(to).filter(|&to| state.slot != Some(to));
            self.pools[SLOTS].release(unused.as_slice());
        }
    }

    /// As [`Self::settle`], for a sequence that stops running. A slot that may have taken in more than
    /// `valid` tokens, and cannot go back, is given up.
    pub fn conclude(&mut self, state: &mut State, valid: usize) {
        self.drop_deferred(state);
        if state.mark.is_none() && valid < state.len {
            self.pools[SLOTS].release(state.slot.take().as_slice());
        }
        self.settle(state, valid);
    }

    /// Forgets all after the first `valid` tokens. Recurrent state goes back to its mark, or else the
    /// backend has kept no more than those.
    pub fn settle(&mut self, state: &mut State, valid: usize) {
        if let Some((len, mut spare)) = state.mark.take() {
            if valid < state.len {
                state.len = len;
                std::mem::swap(&mut state.slot, &mut spare);
            }
            self.pools[SLOTS].release(spare.as_slice());
        }
        state.len = state.len.min(valid);
    }

    /// How many pages of `pool` these hold between them.
    pub fn distinct<'a>(&self, pool: usize, states: impl Iterator<Item = &'a State>) -> usize {
        let mut seen = vec![false; self.pools[pool].size()];
        let pages = states.flat_map(|state| &state.tables[pool].pages[state.tables[pool].first..]);
        pages.filter(|&&page| !std::mem::replace(&mut seen[page as usize], true)).count()
    }

    /// Empties the prefix cache, and says whether that frees everything.
    #[cfg(test)]
    pub fn is_clear(&mut self) -> bool {
        (0..self.pools.len()).for_each(|pool| while self.evict(pool, false) {});
        self.pools.iter().all(|pool| pool.free() == pool.size())
    }
}

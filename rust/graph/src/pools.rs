//! How much state the scheduler wants, for a plan to count.
//!
//! It runs with less, down to [`Need::least`], by making requests wait and by caching less.

use serde::Serialize;

use crate::{Limits, PAGE};

/// Recurrent slots, and windows' worth of pages, that are there for the prefix cache.
const SNAPSHOTS: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Need {
    pub least: usize,
    pub wanted: usize,
}

/// For the widest `window` of any cache. At the least, one request can run alone.
pub fn windowed_pages(limits: &Limits, window: Option<usize>) -> Need {
    let Some(window) = window else { return Need::default() };
    let pages = |tokens: usize| tokens.div_ceil(PAGE);
    let least = pages(limits.context).min(pages(window + limits.tokens) + 1);
    let wanted = (limits.sequences + SNAPSHOTS) * (pages(window) + 2) + pages(limits.tokens);
    Need { least, wanted: wanted.min(limits.pages).max(least) }
}

/// A running request holds one slot, and another while a draft that is not deferred is checked.
pub fn slots(limits: &Limits, recurrent: bool) -> Need {
    if recurrent {
        Need { least: 1, wanted: limits.sequences + SNAPSHOTS }
    } else {
        Need::default()
    }
}

/// `draft_tokens` is 0 without a drafter. Drafts are cut to the rows that a step has left.
pub fn output_rows(limits: &Limits, draft_tokens: usize) -> Need {
    let wanted = limits.sequences.max(1 + draft_tokens) + 3 * draft_tokens;
    Need { least: 1, wanted: wanted.min(limits.tokens) }
}

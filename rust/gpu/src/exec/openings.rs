//! Finds the openings that a step's decoding sequences share, so that attention reads each once.
//!
//! Sequences that took one prefix from the cache have the same first pages. An opening is spread over
//! the whole device, so a sequence that is far longer than the rest gets one too, of its own.

use cuca_graph::{PAGE, Span};

/// The most openings that one step reads apart.
pub const OPENINGS: usize = 4;
/// An opening is a whole number of the widest tile of keys.
const GRAIN: usize = 128 / PAGE;
/// Pages that an opening must spare a layer from reading again, to pay for two more launches.
const LEAST_SPARED: usize = 8192 / PAGE;
/// A sequence would hold up a batch with so many pages, and so many times the others' mean.
const LONG: usize = 4096 / PAGE;
const LONGER: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct Opening {
    pub pages: usize,
    /// The numbers of the spans that begin with it.
    pub members: Vec<usize>,
}

impl Opening {
    fn spared(&self) -> usize {
        self.pages * (self.members.len() - 1)
    }
}

/// Those that spare the most reading, best first. No span has two.
pub fn openings(spans: &[Span]) -> Vec<Opening> {
    // One that follows guesses may be moved back into its older pages.
    if spans.iter().any(|span| span.len != 1 || !span.follows.is_empty()) {
        return vec![];
    }
    let older = |number: usize| {
        let span = &spans[number];
        &span.pages[..span.pages.len().min(span.position / PAGE)]
    };
    let mut sorted: Vec<_> = (0..spans.len()).filter(|&it| older(it).len() >= GRAIN).collect();
    sorted.sort_by_key(|&number| older(number));
    let mut found: Vec<_> = sorted
        .chunk_by(|&a, &b| older(a)[..GRAIN] == older(b)[..GRAIN])
        .filter_map(|kin| {
            let common = |pair: &[usize]| {
                let pages = older(pair[0]).iter().zip(older(pair[1])).take_while(|(a, b)| a == b);
                pages.count() / GRAIN * GRAIN
            };
            best_run(kin, &kin.windows(2).map(common).collect::<Vec<_>>())
        })
        .filter(|opening| opening.spared() >= LEAST_SPARED)
        .collect();
    let all: usize = sorted.iter().map(|&number| older(number).len()).sum();
    for number in sorted {
        let pages = older(number).len();
        let long = pages >= LONG && pages * (spans.len() - 1) > LONGER * (all - pages);
        if long && spans.len() > 2 && !found.iter().any(|it| it.members.contains(&number)) {
            found.push(Opening { pages: pages / GRAIN * GRAIN, members: vec![number] });
        }
    }
    found.sort_by_key(|opening| std::cmp::Reverse((opening.spared(), opening.pages)));
    found.truncate(OPENINGS);
    found
}

/// Of spans in order, where neighbours `i` and `i + 1` share `common[i]` pages: the best run of them.
fn best_run(sorted: &[usize], common: &[usize]) -> Option<Opening> {
    let runs = common.iter().enumerate().map(|(at, &pages)| {
        let first = common[..at].iter().rposition(|&other| other < pages).map_or(0, |it| it + 1);
        (pages, first, common[first..].iter().take_while(|&&other| other >= pages).count())
    });
    let (pages, first, pairs) = runs.max_by_key(|(pages, _, pairs)| pages * pairs)?;
    Some(Opening { pages, members: sorted[first..=first + pairs].to_vec() })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A decoding span whose pages are these runs, and then one of its own that is partly full.
    fn span(runs: &[(u32, u32)], own: u32) -> Span {
        let pages: Vec<_> = runs.iter().flat_map(|&(from, to)| from..to).chain([own]).collect();
        Span { position: (pages.len() - 1) * PAGE + 3, len: 1, pages, ..Span::default() }
    }

    #[test]
    fn each_kin_gets_the_opening_that_spares_most() {
        let spans = [
            span(&[(0, 201)], 9000),
            span(&[(1000, 1300)], 9001),
            span(&[(0, 10), (500, 700)], 9002),
            span(&[(0, 201), (300, 310)], 9003),
            span(&[(2000, 2500)], 9004),
            span(&[(1000, 1300)], 9005),
        ];
        let expected = [
            Opening { pages: 300, members: vec![1, 5] },
            Opening { pages: 200, members: vec![0, 3] },
        ];
        assert_eq!(openings(&spans), expected);
    }

    #[test]
    fn a_sequence_far_longer_than_the_rest_has_an_opening_of_its_own() {
        let lengths = |pages: [u32; 4]| {
            let spans =
                (0..).zip(pages).map(|(n, pages)| span(&[(1000 * n, 1000 * n + pages)], 9000));
            openings(&spans.collect::<Vec<_>>())
        };
        assert_eq!(lengths([5, 301, 0, 20]), [Opening { pages: 300, members: vec![1] }]);
        assert_eq!(lengths([200, 301, 150, 20]), []);
        assert_eq!(lengths([1, 40, 0, 2]), []);
    }

    #[test]
    fn a_short_opening_needs_many_members_and_a_step_of_single_rows() {
        let mut spans: Vec<_> = (0..17).map(|number| span(&[(0, 8)], 100 + number)).collect();
        assert_eq!(openings(&spans), [Opening { pages: 8, members: (0..17).collect() }]);
        assert_eq!(openings(&spans[..16]), []);
        spans[4].len = 2;
        assert_eq!(openings(&spans), []);
    }
}

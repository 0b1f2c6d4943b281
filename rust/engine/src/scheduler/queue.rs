//! The sequences that wait, and whose turn it is.
//!
//! At each level of a [`Client`]'s path, the name with the fewest running sequences goes first, and
//! of those the one that has waited longest since its last turn. One client's go oldest first.

use std::collections::BTreeMap;

use super::Sequence;
use crate::Client;
use crate::client::Tally;

/// The latest id so far, then the turns so far. A sequence arrives at its id, before any turn.
type Time = (u64, u64);

/// One client's waiting sequences.
struct Line {
    /// By id, and never empty.
    sequences: BTreeMap<u64, Sequence>,
    /// Since when each name in the client's path has waited.
    since: [Time; Client::LEVELS],
}

#[derive(Default)]
pub struct Queue {
    lines: BTreeMap<Client, Line>,
    now: Time,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    pub fn push(&mut self, sequence: Sequence) {
        self.now.0 = self.now.0.max(sequence.id);
        let new = || Line { sequences: BTreeMap::new(), since: [(sequence.id, 0); Client::LEVELS] };
        self.lines
            .entry(sequence.client)
            .or_insert_with(new)
            .sequences
            .insert(sequence.id, sequence);
    }

    pub fn remove(&mut self, client: &Client, id: u64) -> Option<Sequence> {
        let sequences = &mut self.lines.get_mut(client)?.sequences;
        let removed = sequences.remove(&id);
        if sequences.is_empty() {
            self.lines.remove(client);
        }
        removed
    }

    /// The sequence whose turn it is, leaving out the clients in `passed`.
    pub fn next(&self, running: &Tally, passed: &[Client]) -> Option<&Sequence> {
        let lines = self.lines.iter().filter(|(client, _)| !passed.contains(client));
        let lines: Vec<_> = lines.collect();
        let mut chosen = lines.as_slice();
        for level in 0..Client::LEVELS {
            let counts = running.siblings(chosen.first()?.0, level);
            chosen = chosen.chunk_by(|a, b| a.0.0[level] == b.0.0[level]).min_by_key(|lines| {
                let since = lines.iter().map(|(_, line)| line.since[level]).min();
                (counts.get(&lines[0].0.0[level]).copied(), since)
            })?;
        }
        chosen[0].1.sequences.values().next()
    }

    /// Removes a sequence that starts to run, and sends its client's names to the back.
    pub fn take_turn(&mut self, client: &Client, id: u64) -> Option<Sequence> {
        self.now.1 += 1;
        for (other, line) in &mut self.lines {
            line.since[..client.shared_levels(other)].fill(self.now);
        }
        self.remove(client, id)
    }
}

/// Which of `running`, whose clients are in `tally`, has to make way for a sequence of `client`:
/// one under a sibling that would still have no fewer afterwards, so that it cannot strike back.
/// It is the youngest of the largest at each level, and so never the oldest of all.
pub fn over_its_share(running: &[Sequence], tally: &Tally, client: &Client) -> Option<usize> {
    let level = (0..Client::LEVELS).find(|&level| {
        let siblings = tally.siblings(client, level);
        let own = siblings.get(&client.0[level]).unwrap_or(&0);
        siblings.values().any(|&count| count >= own + 2)
    })?;
    let mut victim = (0, *client);
    for level in level..Client::LEVELS {
        let counts = tally.siblings(&victim.1, level);
        let clients = running.iter().map(|sequence| sequence.client).enumerate();
        let under = clients.filter(|(_, other)| other.shared_levels(&victim.1) >= level);
        victim = under.max_by_key(|&(index, other)| (counts[&other.0[level]], index))?;
    }
    Some(victim.0)
}

//! Recurrent state that takes in only the guesses that turn out right.
//!
//! A [deferred](cuca_graph::Span::deferred) span leaves its slot alone, and each node notes its
//! rows' [`Change`]s in a journal. Once the draws are made, `replay` takes the state through the rows
//! that they accept. Nodes of one shape share their buffers, so that one launch serves all layers.

mod replay;

use cubecl::prelude::*;
use cubecl::server::Handle;
use cuca_graph::{Change, Graph, Kept, Limits, Result, Step};

use self::replay::{KEPT_WORDS, PlacesLaunch, TILE, count_kept, replay_outer, replay_shift};
use super::common::Quad;
use super::common::rows::DEFERRED;
use super::{ACROSS, buffer, grid, units};
use crate::device::memory::{Memory, part};
use crate::exec::resident::Resident;

/// Layers share a buffer up to this size, which keeps every index within 32 bits.
const SHARED_BYTES: usize = 2 << 30;
/// A binding starts at a multiple of so many floats.
const ALIGNED: usize = 64;

#[cube]
pub fn is_deferred(span: Quad) -> bool {
    span.extract(3usize) >= DEFERRED
}

/// Where the entry for a step's `row` starts, if entries have so many `floats`. `span` is deferred.
#[cube]
pub fn entry_at(span: Quad, row: usize, floats: usize) -> usize {
    ((span.extract(3usize) - DEFERRED) as usize + row - span.extract(0usize) as usize) * floats
}

/// Something of each of a group's layers, `pitch` floats apart.
struct Layered {
    all: Handle,
    pitch: usize,
}

impl Layered {
    fn layer(&self, number: usize) -> Handle {
        part(&self.all, 4 * number * self.pitch, 4 * self.pitch)
    }
}

struct Group {
    change: Change,
    layers: usize,
    states: Layered,
    journals: Layered,
}

/// The buffers of a graph's recurrent nodes.
pub struct Recurrences {
    /// For each recurrence: [slot, state].
    pub states: Vec<Handle>,
    /// For each recurrence: [deferred row, entry].
    pub journals: Vec<Handle>,
    groups: Vec<Group>,
    /// A record for each span that is kept, and then their guesses.
    kept: Handle,
}

impl Recurrences {
    /// Only with `defers` do the journals have any room.
    pub fn allocate(graph: &Graph, limits: &Limits, memory: &Memory, defers: bool) -> Result<Self> {
        let mut alike: Vec<(Change, Vec<usize>)> = vec![];
        let changes = graph.nodes.iter().filter_map(|node| Change::of(&node.op));
        // State that stays on the host has no size here.
        for (id, change) in changes.filter(|&(id, _)| graph.recurrences[id] > 0) {
            match alike.iter_mut().find(|(known, _)| *known == change) {
                Some((_, ids)) => ids.push(id),
                None => alike.push((change, vec![id])),
            }
        }
        let rows = if defers { limits.deferred_rows() } else { 0 };
        let kept = memory.allocate(4 * (KEPT_WORDS + 1) * rows, "the guesses to keep")?;
        let states = vec![kept.clone(); graph.recurrences.len()];
        let mut all = Self { journals: states.clone(), states, groups: vec![], kept };
        for (change, ids) in alike {
            let floats = [graph.recurrences[ids[0]] * limits.slots, change.floats() * rows];
            let [state, journal] = floats.map(|floats| floats.max(1).next_multiple_of(ALIGNED));
            let most = SHARED_BYTES.min(memory.largest_buffer) / (4 * state.max(journal));
            for ids in ids.chunks(most.max(1)) {
                let layered = |pitch: usize, what: &str| -> Result<Layered> {
                    Ok(Layered { all: memory.allocate(4 * pitch * ids.len(), what)?, pitch })
                };
                let states = layered(state, "recurrent state")?;
                let journals = layered(journal, "the recurrent layers' journals")?;
                for (number, &id) in ids.iter().enumerate() {
                    (all.states[id], all.journals[id]) =
                        (states.layer(number), journals.layer(number));
                }
                all.groups.push(Group { change, layers: ids.len(), states, journals });
            }
        }
        Ok(all)
    }
}

/// The latest step's deferred spans: the first output row of each, and the start of its record.
#[derive(Default)]
pub struct Deferred(Vec<(usize, [u32; 3])>);

impl Deferred {
    pub fn of(step: &Step) -> Self {
        let spans = step.deferred_spans().map(|(span, row, entry)| {
            let from = span.slots.from.expect("`Checked` has seen that it has a slot");
            (row, [from, span.slots.to, entry as u32])
        });
        Self(spans.collect())
    }

    /// Queues the replay of `kept`, behind the draws.
    pub fn keep(&self, model: &Resident, kept: &[Kept]) {
        let mut words = vec![0; KEPT_WORDS * kept.len()];
        for (number, Kept { row, guesses }) in kept.iter().enumerate() {
            let found = self.0.iter().find(|(first, _)| first == row);
            let (_, [from, to, entry]) = *found.expect("`Checked` has seen that it was deferred");
            let [draw, guesses_at, count] = [*row, words.len(), guesses.len()].map(|it| it as u32);
            let record = [from, to, entry, 0, draw, guesses_at, count];
            words[KEPT_WORDS * number..][..KEPT_WORDS].copy_from_slice(&record);
            words.extend(guesses);
        }
        model.memory.write(&model.recurrences.kept, 0, words);
        launch(model, kept.len());
    }
}

/// Has the kernels compiled, if the model can need them.
pub fn warm_up(model: &Resident) {
    if model.defers && !model.recurrences.groups.is_empty() {
        launch(model, 0);
    }
}

fn launch(model: &Resident, count: usize) {
    let (client, Recurrences { groups, kept, .. }) = (&model.memory.client, &model.recurrences);
    let cubes = grid([count.div_ceil(ACROSS).max(1), 1, 1]);
    // SAFETY: `keep` points each record at its guesses, and `Checked` has seen a draw for each of those.
    unsafe {
        let sampled = buffer(&model.sampled);
        count_kept::launch_unchecked(client, cubes, units(ACROSS), buffer(kept), sampled, count);
    }
    for Group { change, layers, states, journals } in groups {
        let places = PlacesLaunch::new(buffer(kept), count, states.pitch, journals.pitch);
        let (journal, state) = (buffer(&journals.all), buffer(&states.all));
        let cubes = |units: usize| grid([units.div_ceil(ACROSS), *layers, count.max(1)]);
        match *change {
            // SAFETY: `Checked` has held each span to the slots, and all their rows to the journals.
            Change::Shift { kept, width } => unsafe {
                let (cubes, dim) = (cubes(width), units(ACROSS));
                replay_shift::launch_unchecked(
                    client, cubes, dim, places, journal, state, kept, width,
                );
            },
            // SAFETY: likewise.
            Change::Outer(outer) => unsafe {
                let tiles = outer.columns.div_ceil(TILE) * outer.key_size.div_ceil(TILE);
                let (cubes, dim) = (cubes(outer.heads * tiles), units(ACROSS));
                replay_outer::launch_unchecked(client, cubes, dim, places, journal, state, outer);
            },
        }
    }
}

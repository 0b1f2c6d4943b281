//! Which expert has which slot, and which should have one. An *entry* is one expert of one layer.
//!
//! An entry's score is the number of its uses, of which each counts half as much after
//! [`HALF_LIFE`] steps. A miss takes the slot with the lowest score once it is ahead by [`MARGIN`]
//! fresh uses, which is about what an upload costs.

use crate::ops::common::rows::NONE;

const HALF_LIFE: f32 = 16.0;
const MARGIN: f32 = 2.5;
/// Instead of old uses shrinking, new ones grow. At this weight all are scaled back.
const HEAVIEST: f32 = 1e12;

pub struct Ledger {
    /// For each entry: its slot or [`NONE`], its pool, and its score.
    pub slots: Vec<u32>,
    pools: Vec<usize>,
    scores: Vec<f32>,
    /// For each slot of each pool, the entry that it holds or waits for.
    tenants: Vec<Vec<usize>>,
    /// What a use adds to a score.
    weight: f32,
    /// The entries that have missed since the last choice.
    missed: Vec<usize>,
    /// Entries that are on their way to a slot.
    pub coming: Vec<(usize, usize)>,
}

impl Ledger {
    /// `layers` has each one's pool and experts, and `sizes` each pool's slots, which are no more than
    /// its experts. The layers' first experts are to fill those evenly.
    pub fn new(layers: &[(usize, usize)], sizes: &[usize]) -> Self {
        let entries = layers.iter().flat_map(|&(pool, count)| (0..count).map(move |it| (it, pool)));
        let entries: Vec<_> = entries.collect();
        let mut order: Vec<_> = (0..entries.len()).collect();
        order.sort_by_key(|&entry| entries[entry].0);
        let first = |(pool, &size): (usize, &usize)| {
            order.iter().copied().filter(|&entry| entries[entry].1 == pool).take(size).collect()
        };
        let tenants: Vec<Vec<_>> = sizes.iter().enumerate().map(first).collect();
        Self {
            slots: vec![NONE; entries.len()],
            pools: entries.iter().map(|entry| entry.1).collect(),
            scores: vec![0.0; entries.len()],
            coming: tenants.iter().flat_map(|pool| pool.iter().copied().zip(0..)).collect(),
            tenants,
            weight: 1.0,
            missed: vec![],
        }
    }

    pub fn next_step(&mut self) {
        self.weight *= (1.0 / HALF_LIFE).exp2();
        if self.weight > HEAVIEST {
            self.scores.iter_mut().for_each(|score| *score /= self.weight);
            self.weight = 1.0;
        }
    }

    pub fn note_use(&mut self, entry: usize) {
        self.scores[entry] += self.weight;
        if self.slots[entry] == NONE && self.missed.len() < self.slots.len() {
            self.missed.push(entry);
        }
    }

    /// Gives their slots to the entries that were coming.
    pub fn admit(&mut self) {
        self.coming.drain(..).for_each(|(entry, slot)| self.slots[entry] = slot as u32);
    }

    /// Frees a slot for each of up to `most` of the best misses, which are then `coming`.
    pub fn choose(&mut self, most: usize) {
        assert!(self.coming.is_empty());
        let (mut missed, scores) = (std::mem::take(&mut self.missed), &self.scores);
        missed.retain(|&entry| self.slots[entry] == NONE);
        missed.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
        missed.dedup();
        for entry in missed.into_iter().take(most) {
            let tenants = self.tenants[self.pools[entry]].iter_mut().enumerate();
            // Scores are not negative, so their bits are in their order.
            let lowest = tenants.min_by_key(|(_, tenant)| scores[**tenant].to_bits());
            if let Some((slot, tenant)) = lowest
                && scores[entry] > scores[*tenant] + MARGIN * self.weight
            {
                self.slots[std::mem::replace(tenant, entry)] = NONE;
                self.coming.push((entry, slot));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(ledger: &Ledger) -> Vec<usize> {
        (0..ledger.slots.len()).filter(|&entry| ledger.slots[entry] != NONE).collect()
    }

    fn step(ledger: &mut Ledger, uses: &[usize]) {
        ledger.next_step();
        uses.iter().for_each(|&entry| ledger.note_use(entry));
        ledger.admit();
        ledger.choose(2);
    }

    #[test]
    fn slots_follow_recent_use_across_layers_and_within_pools() {
        let mut ledger = Ledger::new(&[(0, 10), (1, 10), (0, 10)], &[4, 1]);
        ledger.admit();
        assert_eq!(held(&ledger), [0, 1, 10, 20, 21]);
        step(&mut ledger, &[9]);
        assert!(ledger.coming.is_empty(), "one use is not enough");
        for uses in [[3, 4, 5, 6, 17], [7, 12, 22, 23, 24]] {
            (0..2000).for_each(|_| step(&mut ledger, &uses));
            assert_eq!(held(&ledger), uses);
        }
        let mut slots = [7, 22, 23, 24].map(|entry| ledger.slots[entry]);
        slots.sort();
        assert_eq!(slots, [0, 1, 2, 3]);
    }
}

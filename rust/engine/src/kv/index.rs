//! The cached pages or slots of one pool: found by their [`Key`], and evicted least recently used
//! first. Each operation takes time in the logarithm of their number.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::key::Key;

/// How much an entry is wanted. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// A spare entry is not kept, and goes before all that are.
    kept: bool,
    used_at: u64,
}

#[derive(Default)]
pub struct Index {
    /// The page or slot for each prefix.
    items: BTreeMap<Arc<Key>, (u32, Rank)>,
    ranks: BTreeMap<Rank, Arc<Key>>,
    clock: u64,
}

/// An entry that shares `len` positions of its last page with the key that was sought.
pub struct Match {
    pub key: Arc<Key>,
    pub item: u32,
    pub len: usize,
}

impl Index {
    fn matched(sought: &Key, (key, entry): (&Arc<Key>, &(u32, Rank))) -> Option<Match> {
        let len = key.common(sought);
        (len > 0).then(|| Match { key: key.clone(), item: entry.0, len })
    }

    /// The entry that shares the most with `key`.
    pub fn longest(&self, key: &Key) -> Option<Match> {
        let before = self.items.range::<Key, _>(..key).next_back();
        let neighbours = before.into_iter().chain(self.items.range::<Key, _>(key..).next());
        neighbours.filter_map(|entry| Self::matched(key, entry)).max_by_key(|found| found.len)
    }

    /// The entries that `key` starts with and that end in its last page, longest first.
    pub fn prefixes(&self, mut key: Key) -> Vec<Match> {
        let mut all = vec![];
        while let Some(entry) = self.items.range::<Key, _>(..=&key).next_back()
            && let Some(found) = Self::matched(&key, entry)
        {
            let is_prefix = found.len == found.key.len();
            key.truncate(found.len - usize::from(is_prefix));
            all.extend(is_prefix.then_some(found));
        }
        all
    }

    /// `key` must not have an entry.
    pub fn insert(&mut self, key: Arc<Key>, item: u32, kept: bool) {
        self.clock += 1;
        let rank = Rank { kept, used_at: self.clock };
        self.ranks.insert(rank, key.clone());
        self.items.insert(key, (item, rank));
    }

    /// Gives the entry's item, and whether it was kept.
    pub fn remove(&mut self, key: &Key) -> Option<(u32, bool)> {
        let (item, rank) = self.items.remove(key)?;
        self.ranks.remove(&rank);
        Some((item, rank.kept))
    }

    /// Makes an entry the last to go. False if there is none.
    pub fn keep(&mut self, key: Arc<Key>) -> bool {
        self.remove(&key).map(|(item, _)| self.insert(key, item, true)).is_some()
    }

    /// Removes the least wanted entry, unless that is a kept one and only `spare` ones may go.
    pub fn evict(&mut self, spare: bool) -> Option<u32> {
        let (_, key) = self.ranks.first_key_value().filter(|(rank, _)| !(spare && rank.kept))?;
        self.remove(&key.clone()).map(|(item, _)| item)
    }
}

//! Who asks, so that the sequences and the queue can be shared out fairly.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use cuca_graph::{Error, Result};

/// A path of names, outermost first: an API key, a user and one request's choices, for example.
/// At each level, the names under one parent have equal rights.
///
/// Names are kept as short hashes. Two that collided would share their turns, and nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Client(pub(crate) [u64; Self::LEVELS]);

impl Client {
    pub const LEVELS: usize = 4;

    pub fn new(names: &[impl Hash]) -> Result<Self> {
        if names.len() > Self::LEVELS {
            return Err(Error::Config(format!("a client has at most {} names", Self::LEVELS)));
        }
        let mut path = [0; Self::LEVELS];
        for (short, name) in path.iter_mut().zip(names) {
            let mut hasher = DefaultHasher::new();
            name.hash(&mut hasher);
            *short = hasher.finish();
        }
        Ok(Self(path))
    }

    /// How many names the two paths start with in common.
    pub(crate) fn shared_levels(&self, other: &Self) -> usize {
        self.0.iter().zip(other.0).take_while(|(ours, theirs)| *ours == theirs).count()
    }
}

/// A count of requests for each client.
#[derive(Default)]
pub(crate) struct Tally {
    counts: BTreeMap<Client, usize>,
    total: usize,
}

impl Tally {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn add(&mut self, client: Client) {
        *self.counts.entry(client).or_default() += 1;
        self.total += 1;
    }

    pub fn remove(&mut self, client: Client) {
        let count = self.counts.remove(&client).expect("a request was counted off twice");
        self.counts.extend((count > 1).then_some((client, count - 1)));
        self.total -= 1;
    }

    /// The sums by name at `level`, of the clients that have the names of `client` above it.
    pub fn siblings(&self, client: &Client, level: usize) -> BTreeMap<u64, usize> {
        let [mut first, mut last] = [*client; 2];
        first.0[level..].fill(0);
        last.0[level..].fill(u64::MAX);
        let mut sums = BTreeMap::new();
        for (sibling, count) in self.counts.range(first..=last) {
            *sums.entry(sibling.0[level]).or_default() += count;
        }
        sums
    }

    /// Whether `client` may add a request, where there is room for `room`. Each sibling counts as
    /// no larger than `client` would then be, so a flood is refused and its neighbours are not.
    pub fn admits(&self, client: &Client, room: usize) -> bool {
        let others = |level: usize| {
            let mut siblings = self.siblings(client, level);
            let own = siblings.remove(&client.0[level]).unwrap_or(0);
            siblings.into_values().map(|count| count.min(own + 1)).sum::<usize>()
        };
        let own = self.counts.get(client).copied().unwrap_or(0);
        self.total < room || own + (0..Client::LEVELS).map(others).sum::<usize>() < room
    }
}

impl FromIterator<Client> for Tally {
    fn from_iter<T: IntoIterator<Item = Client>>(clients: T) -> Self {
        let mut tally = Self::default();
        clients.into_iter().for_each(|client| tally.add(client));
        tally
    }
}

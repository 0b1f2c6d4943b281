//! Gives a graph's values their buffers. Values whose lives do not overlap may share one.

use std::cmp::Reverse;

use crate::{Graph, Limits, Op, ValueId};

pub struct Sharing {
    /// Of each buffer, in the unit of the values' sizes.
    pub sizes: Vec<usize>,
    /// For each value, its buffer.
    pub homes: Vec<usize>,
}

/// A value, with the first and the last node that need it.
#[derive(Clone, Copy)]
struct Life {
    value: ValueId,
    size: usize,
    first: usize,
    last: usize,
}

impl Sharing {
    /// `last` is, for each value, the last node that needs it.
    pub fn of(graph: &Graph, last: &[usize], size: impl Fn(ValueId) -> usize) -> Self {
        let inputs = graph.inputs.iter().map(|port| (0, port.value));
        let lives = inputs
            .chain(graph.nodes.iter().map(|node| node.out).enumerate())
            .map(|(first, value)| Life { value, size: size(value), first, last: last[value] });
        Self::smallest(lives.collect(), graph.values.len())
    }

    /// In bytes, as a GPU shares them. It keeps some values longer than their last reader, so no
    /// backend needs more.
    pub fn on_gpu(graph: &Graph, limits: &Limits) -> Self {
        let mut last = graph.last_reads();
        for (index, node) in graph.nodes.iter().enumerate() {
            // A product may do the work of a norm before it, and of a convolution after it.
            let shares_a_launch = match (&node.op, graph.nodes.get(index + 1).map(|next| &next.op))
            {
                (Op::Norm { .. }, Some(Op::Matmul(product))) => product.x.value == node.out,
                (Op::Matmul(_), Some(Op::Conv { x, .. })) => x.value == node.out,
                _ => false,
            };
            for read in node.reads().iter().filter(|_| shares_a_launch) {
                last[read.value] = last[read.value].max(index + 1);
            }
        }
        for node in &graph.nodes {
            // Where all rows are outputs, a pick's result is its operand, which must live as long.
            if let Op::Pick { x } = node.op {
                last[x.value] = last[x.value].max(last[node.out]);
            }
        }
        graph.inputs.iter().for_each(|port| last[port.value] = usize::MAX);
        Self::of(graph, &last, |value| {
            let value = graph.values[value];
            limits.rows(value.rows).saturating_mul(4 * value.width.next_multiple_of(4))
        })
    }

    /// Running order suits most models. Largest first is better where it would leave a small,
    /// long-lived value in a large buffer.
    fn smallest(mut lives: Vec<Life>, values: usize) -> Self {
        let running = Self::in_order(&lives, values);
        lives.sort_by_key(|life| Reverse(life.size));
        std::cmp::min_by_key(running, Self::in_order(&lives, values), |sharing| {
            sharing.sizes.iter().fold(0, |sum: usize, &size| sum.saturating_add(size))
        })
    }

    /// Each value takes the buffer nearest in size of those that are free for all its life.
    fn in_order(lives: &[Life], values: usize) -> Self {
        let (mut sizes, mut homes) = (Vec::<usize>::new(), vec![0; values]);
        // For each buffer its values, which do not overlap, in running order.
        let mut tenants: Vec<Vec<Life>> = vec![];
        for &life in lives {
            let gaps = tenants.iter().enumerate().filter_map(|(buffer, held)| {
                let at = held.partition_point(|other| other.last < life.first);
                held.get(at).is_none_or(|next| life.last < next.first).then_some((buffer, at))
            });
            let nearest = gaps.min_by_key(|&(buffer, _)| sizes[buffer].abs_diff(life.size));
            let (buffer, at) = nearest.unwrap_or_else(|| {
                sizes.push(0);
                tenants.push(vec![]);
                (sizes.len() - 1, 0)
            });
            sizes[buffer] = sizes[buffer].max(life.size);
            tenants[buffer].insert(at, life);
            homes[life.value] = buffer;
        }
        Self { sizes, homes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lives(all: impl IntoIterator<Item = (usize, usize, usize)>) -> Vec<Life> {
        let life = |(value, (size, first, last))| Life { value, size, first, last };
        all.into_iter().enumerate().map(life).collect()
    }

    #[test]
    fn a_small_value_does_not_keep_a_large_one_from_its_buffer() {
        let lives = lives([(100, 0, 0), (1, 1, 2), (100, 2, 2)]);
        assert_eq!(Sharing::in_order(&lives, 3).sizes, [100, 100]);
        assert_eq!(Sharing::smallest(lives, 3).sizes, [100, 1]);
    }

    #[test]
    fn values_that_are_live_together_never_share() {
        for seed in 1..200 {
            let scattered = |at: usize, most: usize| (at + 7).pow(3) * seed % 1009 % most;
            let all = (0..60).map(|at| (1 + scattered(at, 50), at, at + scattered(2 * at, 9)));
            let mut lives = lives(all);
            let running = Sharing::in_order(&lives, 60);
            lives.sort_by_key(|life| Reverse(life.size));
            for Sharing { sizes, homes } in [running, Sharing::in_order(&lives, 60)] {
                assert!(sizes.len() < 20);
                for (at, one) in lives.iter().enumerate() {
                    assert!(one.size <= sizes[homes[one.value]]);
                    for other in &lives[..at] {
                        let apart = one.last < other.first || other.last < one.first;
                        assert!(apart || homes[one.value] != homes[other.value]);
                    }
                }
            }
        }
    }
}

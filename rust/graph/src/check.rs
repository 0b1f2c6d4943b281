//! Verifies every id, shape and view of a graph, so that kernels can trust them. Each operation
//! checks its own shapes, with what is here.

use crate::*;

/// The failed condition, without the node's name.
pub type Verdict<T = ()> = std::result::Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}
pub(crate) use require;

/// No size reaches this, so a product of two never overflows and one fits a kernel's integers.
pub const HUGE: usize = 1 << 31;

pub fn sizes(what: &str, sizes: &[usize]) -> Verdict {
    require!(sizes.iter().all(|size| (1..HUGE).contains(size)), "{what} has the sizes {sizes:?}");
    Ok(())
}

pub fn equal(what: &str, found: usize, wanted: usize) -> Verdict {
    require!(found == wanted, "{what} is {found}, but must be {wanted}");
    Ok(())
}

pub fn positive(what: &str, number: f32) -> Verdict {
    require!(number > 0.0 && number.is_finite(), "{what} is {number}");
    Ok(())
}

pub fn entry<'a, T>(what: &str, items: &'a [T], id: usize) -> Verdict<&'a T> {
    items.get(id).ok_or_else(|| format!("there is no {what} {id}"))
}

impl Weight {
    fn check_shape(&self) -> Verdict {
        let RowSelection { start, run, stride } = self.selection;
        sizes("it", &[self.rows, self.cols, run, stride, start.saturating_add(1)])?;
        require!(run <= stride, "its rows overlap");
        let Format { name, block, .. } = self.format;
        require!(
            self.cols.is_multiple_of(*block),
            "its {} columns are not whole {name} blocks",
            self.cols
        );
        let Some(Band { start, whole }) = self.band else { return Ok(()) };
        sizes("its tensor", &[whole])?;
        let aligned = start.is_multiple_of(*block) && whole.is_multiple_of(*block);
        let inside = start.saturating_add(self.cols) <= whole;
        require!(aligned && inside, "{whole} columns have no {name} blocks from {start} on");
        Ok(())
    }

    fn check_contents(&self) -> Verdict {
        let last = self.selection.tensor_row(self.rows - 1);
        require!(last < self.bytes.len() / self.pitch(), "it has no row {last}");
        let scales = self.scales.len().max(1);
        require!(self.bytes.len().is_multiple_of(scales), "{scales} scales do not divide it");
        equal("its codebook's length", self.codebook.len(), self.format.codebook_len())
    }
}

/// What the nodes so far have written.
pub struct Walk<'a> {
    pub graph: &'a Graph,
    values: Vec<bool>,
    caches: Vec<bool>,
    recurrences: Vec<bool>,
}

impl Graph {
    pub fn check(&self) -> Result<()> {
        self.check_shapes()?;
        self.check_weights(Weight::check_contents)
    }

    fn check_weights(&self, check: fn(&Weight) -> Verdict) -> Result<()> {
        self.weights.iter().try_for_each(|weight| {
            check(weight).map_err(|why| blame(&format!("tensor `{}`", weight.name), why))
        })
    }

    /// All of [`Graph::check`] that a file's header can answer.
    pub fn check_shapes(&self) -> Result<()> {
        self.check_weights(Weight::check_shape)?;
        let mut walk = Walk {
            graph: self,
            values: vec![false; self.values.len()],
            caches: vec![false; self.caches.len()],
            recurrences: vec![false; self.recurrences.len()],
        };
        walk.start().map_err(|why| blame("the model", why))?;
        for node in &self.nodes {
            walk.node(node).map_err(|why| blame(&format!("`{}`", node.name), why))?;
        }
        walk.finish().map_err(|why| blame("the model", why))
    }
}

fn blame(place: &str, why: String) -> Error {
    Error::ModelFile(format!("{place} cannot run: {why}"))
}

impl Cache {
    pub(crate) fn check(&self) -> Verdict {
        sizes("a cache", &[self.heads, self.head_size, self.value_size, self.window.unwrap_or(1)])?;
        let Self { heads, head_size, value_size, .. } = *self;
        require!(
            !self.latent || (heads == 1 && value_size < head_size && value_size % 16 == 0),
            "a latent of {value_size} columns must be a multiple of 16, and lead a single, wider key"
        );
        Ok(())
    }
}

fn distinct(ports: &[Port]) -> Verdict {
    let mut names = std::collections::HashSet::new();
    let again = ports.iter().find(|port| !names.insert(&port.name));
    again.map_or(Ok(()), |port| Err(format!("two inputs or outputs are named `{}`", port.name)))
}

fn write_once(what: &str, written: &mut [bool], id: usize) -> Verdict {
    require!(!*entry(what, written, id)?, "{what} {id} is written twice");
    written[id] = true;
    Ok(())
}

impl Walk<'_> {
    fn start(&mut self) -> Verdict {
        let graph = self.graph;
        graph.values.iter().try_for_each(|value| sizes("a value", &[value.width]))?;
        graph.caches.iter().try_for_each(Cache::check)?;
        let whole = graph.weights.iter().all(|weight| weight.band.is_none());
        require!(whole || graph.has_sums(), "only a split by row takes a part of the columns");
        distinct(&graph.inputs).and(distinct(&graph.outputs))?;
        graph.inputs.iter().try_for_each(|port| write_once("value", &mut self.values, port.value))
    }

    fn finish(&self) -> Verdict {
        let mut written = self.values.iter().chain(&self.caches).chain(&self.recurrences);
        require!(written.all(|&done| done), "a value or a state is never written");
        let mut outputs = self.graph.outputs.iter();
        outputs.try_for_each(|port| entry("value", &self.values, port.value).map(drop))
    }

    fn node(&mut self, node: &Node) -> Verdict {
        let out = *entry("value", &self.graph.values, node.out)?;
        let needs = node.op.needs();
        for (place, view) in node.reads().into_iter().enumerate() {
            let picks = place < needs.operands.len()
                && matches!(node.op, Op::Pick { .. } | Op::Pool { .. } | Op::Merge { .. });
            self.view(view, if picks { Rows::Tokens } else { out.rows })?;
        }
        let rows = needs.rows.unwrap_or(out.rows);
        require!(out.rows == rows, "its rows must be {rows:?}");
        equal("its width", out.width, node.op.check(self)?)?;

        node.epilogue.check(out.width)?;
        // A GPU may leave these to another node, and give them no buffer of their own.
        let implied = matches!(node.op, Op::Pick { .. } | Op::Norm { .. });
        require!(!(node.summed && implied), "a pick or a norm cannot be summed");
        write_once("value", &mut self.values, node.out)
    }

    fn view(&self, view: View, rows: Rows) -> Verdict {
        let View { value: id, start, width } = view;
        require!(*entry("value", &self.values, id)?, "value {id} is read before it is written");
        let value = self.graph.values[id];
        let inside = width > 0 && start.saturating_add(width) <= value.width;
        require!(inside, "value {id} has no {width} columns from {start}");
        require!(value.rows == rows, "the rows of value {id} must be {rows:?}");
        Ok(())
    }

    pub fn constant(&self, what: &str, id: Option<ConstantId>, len: usize) -> Verdict {
        let Some(id) = id else { return Ok(()) };
        let found = entry("constant", &self.graph.constants, id)?.len();
        equal(&format!("the length of {what}"), found, len)
    }

    pub fn norm(&self, norm: Option<Norm>, group: usize) -> Verdict {
        let Some(norm) = norm else { return Ok(()) };
        equal("a norm's group", norm.group, group)?;
        require!((0.0..f32::MAX).contains(&norm.epsilon), "a norm's epsilon is {}", norm.epsilon);
        self.constant("a norm's gain", norm.gain, group)
    }

    /// The rows of a weight that multiplies `cols` columns.
    pub fn matrix(&self, id: WeightId, cols: usize) -> Verdict<usize> {
        let weight = entry("weight", &self.graph.weights, id)?;
        require!(!weight.on_host, "`{}` is multiplied, so it cannot stay on the host", weight.name);
        equal(&format!("the width of `{}`", weight.name), weight.cols, cols)?;
        Ok(weight.rows)
    }

    pub fn write_cache(&mut self, id: CacheId) -> Verdict {
        write_once("cache", &mut self.caches, id)
    }

    pub fn read_cache(&self, id: CacheId) -> Verdict {
        require!(*entry("cache", &self.caches, id)?, "cache {id} is read before it is written");
        Ok(())
    }

    pub fn recurrence(&mut self, id: RecurrenceId, floats: usize) -> Verdict {
        write_once("recurrence", &mut self.recurrences, id)?;
        sizes("its state", &[floats])?;
        equal("its state's size", self.graph.recurrences[id], floats)
    }
}

//! Verifies every id, shape and view of a graph, and of a step, so that kernels can trust them.

use crate::*;

/// The failed condition, without the node's name.
type Checked<T = ()> = std::result::Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

/// No size reaches this, so a product of two never overflows and one fits a kernel's integers.
const HUGE: usize = 1 << 31;

fn sizes(what: &str, sizes: &[usize]) -> Checked {
    require!(sizes.iter().all(|size| (1..HUGE).contains(size)), "{what} has the sizes {sizes:?}");
    Ok(())
}

fn equal(what: &str, found: usize, wanted: usize) -> Checked {
    require!(found == wanted, "{what} is {found}, but must be {wanted}");
    Ok(())
}

fn positive(what: &str, number: f32) -> Checked {
    require!(number > 0.0 && number.is_finite(), "{what} is {number}");
    Ok(())
}

fn entry<'a, T>(what: &str, items: &'a [T], id: usize) -> Checked<&'a T> {
    items.get(id).ok_or_else(|| format!("there is no {what} {id}"))
}

impl Weight {
    fn check(&self) -> Checked {
        let RowSelection { start, run, stride } = self.selection;
        sizes("it", &[self.rows, self.cols, run, stride, start.saturating_add(1)])?;
        require!(run <= stride, "its rows overlap");
        let Format { name, block, .. } = self.format;
        require!(
            self.cols.is_multiple_of(*block),
            "its {} columns are not whole {name} blocks",
            self.cols
        );
        let last = self.selection.tensor_row(self.rows - 1);
        require!(last < self.bytes.len() / self.row_bytes(), "it has no row {last}");
        equal("its codebook's length", self.codebook.len(), self.format.codebook_len())
    }
}

/// What the nodes so far have written.
struct Walk<'a> {
    graph: &'a Graph,
    values: Vec<bool>,
    caches: Vec<bool>,
    recurrences: Vec<bool>,
}

impl Graph {
    pub fn check(&self) -> Result<()> {
        let blame = |place: &str, why| Error::ModelFile(format!("{place} cannot run: {why}"));
        for weight in &self.weights {
            weight.check().map_err(|why| blame(&format!("tensor `{}`", weight.name), why))?;
        }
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

fn write_once(what: &str, written: &mut [bool], id: usize) -> Checked {
    require!(!*entry(what, written, id)?, "{what} {id} is written twice");
    written[id] = true;
    Ok(())
}

impl Walk<'_> {
    fn start(&mut self) -> Checked {
        let graph = self.graph;
        graph.values.iter().try_for_each(|value| sizes("a value", &[value.width]))?;
        for cache in &graph.caches {
            sizes("a cache", &[cache.heads, cache.head_size, cache.window.unwrap_or(1)])?;
        }
        graph.inputs.iter().try_for_each(|&input| write_once("value", &mut self.values, input))
    }

    fn finish(&self) -> Checked {
        let mut written = self.values.iter().chain(&self.caches).chain(&self.recurrences);
        require!(written.all(|&done| done), "a value or a state is never written");
        self.graph.outputs.iter().try_for_each(|&id| entry("value", &self.values, id).map(drop))
    }

    fn node(&mut self, node: &Node) -> Checked {
        let out = *entry("value", &self.graph.values, node.out)?;
        let own = node.reads().len()
            - usize::from(node.epilogue.factor.is_some())
            - usize::from(node.epilogue.residual.is_some());
        for (place, view) in node.reads().into_iter().enumerate() {
            let picks = place < own && matches!(node.op, Op::Pick { .. });
            self.view(view, if picks { Rows::Tokens } else { out.rows })?;
        }
        let rows = match &node.op {
            Op::Embed { .. } | Op::Conv { .. } | Op::Delta(_) => Rows::Tokens,
            Op::Attention(Attention { write: Some(_), .. }) => Rows::Tokens,
            Op::Pick { .. } => Rows::Outputs,
            _ => out.rows,
        };
        require!(out.rows == rows, "its rows must be {rows:?}");
        equal("its width", out.width, self.op(&node.op)?)?;

        let Epilogue { activation, factor, scale, residual, total_scale } = node.epilogue;
        for activation in [activation, factor.and_then(|factor| factor.activation)] {
            if let Some(Activation::Softcap(cap)) = activation {
                positive("its cap", cap)?;
            }
        }
        require!(scale.is_finite() && total_scale.is_finite(), "a scale is not finite");
        if let Some(factor) = factor.filter(|factor| factor.x.width != 1) {
            equal("its factor's width", factor.x.width, out.width)?;
        }
        equal("its residual's width", residual.map_or(out.width, |view| view.width), out.width)?;
        write_once("value", &mut self.values, node.out)
    }

    fn view(&self, view: View, rows: Rows) -> Checked {
        let View { value: id, start, width } = view;
        require!(*entry("value", &self.values, id)?, "value {id} is read before it is written");
        let value = self.graph.values[id];
        let inside = width > 0 && start.saturating_add(width) <= value.width;
        require!(inside, "value {id} has no {width} columns from {start}");
        require!(value.rows == rows, "the rows of value {id} must be {rows:?}");
        Ok(())
    }

    fn constant(&self, what: &str, id: Option<ConstantId>, len: usize) -> Checked {
        let Some(id) = id else { return Ok(()) };
        let found = entry("constant", &self.graph.constants, id)?.len();
        equal(&format!("the length of {what}"), found, len)
    }

    fn norm(&self, norm: Option<Norm>, group: usize) -> Checked {
        let Some(norm) = norm else { return Ok(()) };
        equal("a norm's group", norm.group, group)?;
        require!((0.0..f32::MAX).contains(&norm.epsilon), "a norm's epsilon is {}", norm.epsilon);
        self.constant("a norm's gain", norm.gain, group)
    }

    /// The rows of a weight that multiplies `cols` columns.
    fn matrix(&self, id: WeightId, cols: usize) -> Checked<usize> {
        let weight = entry("weight", &self.graph.weights, id)?;
        require!(!weight.on_host, "`{}` is multiplied, so it cannot stay on the host", weight.name);
        equal(&format!("the width of `{}`", weight.name), weight.cols, cols)?;
        Ok(weight.rows)
    }

    fn recurrence(&mut self, id: RecurrenceId, floats: usize) -> Checked {
        write_once("recurrence", &mut self.recurrences, id)?;
        sizes("its state", &[floats])?;
        equal("its state's size", self.graph.recurrences[id], floats)
    }

    /// The width of the result.
    fn op(&mut self, op: &Op) -> Checked<usize> {
        match op {
            Op::Embed { table } => Ok(entry("weight", &self.graph.weights, *table)?.cols),
            Op::Map { x } | Op::Pick { x } => Ok(x.width),
            Op::Norm { x, norm } => {
                let divides = x.width.checked_rem(norm.group) == Some(0);
                require!(divides, "{} columns are not groups of {}", x.width, norm.group);
                self.norm(Some(*norm), norm.group).map(|()| x.width)
            }
            Op::Matmul(op) => self.matmul(op),
            Op::Attention(op) => self.attention(op).map(|()| op.q.width),
            Op::Experts(op) => self.experts(op),
            Op::Conv { x, kernel, taps, state } => {
                require!((2..HUGE).contains(taps), "it has {taps} taps");
                self.constant("its kernel", Some(*kernel), x.width * taps)?;
                self.recurrence(*state, x.width * (taps - 1)).map(|()| x.width)
            }
            Op::Delta(op) => self.delta(op),
        }
    }

    fn matmul(&self, op: &Matmul) -> Checked<usize> {
        self.norm(op.norm, op.x.width)?;
        let rows = op.weights.iter().map(|&id| self.matrix(id, op.x.width));
        let rows = rows.collect::<Checked<Vec<_>>>()?;
        let Some((_, leading)) = rows.split_last() else { return Err("it has no weight".into()) };
        require!(leading.iter().all(|rows| rows % 4 == 0), "its weights have {rows:?} rows");
        self.constant("its bias", op.bias, rows.iter().sum())?;
        match (op.gate, &rows[..]) {
            (None, _) => Ok(rows.iter().sum()),
            (Some(gate), &[width, up]) if width == up => join(gate).map(|()| width),
            _ => Err(format!("a gate cannot join weights of {rows:?} rows")),
        }
    }

    fn attention(&mut self, op: &Attention) -> Checked {
        let Cache { heads, head_size, .. } = *entry("cache", &self.graph.caches, op.cache)?;
        let kv = heads * head_size;
        require!(
            op.q.width.is_multiple_of(kv),
            "its queries do not share {heads} K/V heads evenly"
        );
        self.norm(op.q_norm, head_size)?;
        if let Some(write) = op.write {
            equal("its keys' width", write.k.width, kv)?;
            equal("its values' width", write.v.width, kv)?;
            self.norm(write.k_norm, head_size)?;
            self.norm(write.v_norm, head_size)?;
            write_once("cache", &mut self.caches, op.cache)?;
        }
        require!(self.caches[op.cache], "cache {} is read before it is written", op.cache);
        if let Some(rope) = op.rope {
            let pairs = entry("constant", &self.graph.constants, rope.frequencies)?.len();
            let fits = (1..=head_size / 2).contains(&pairs);
            require!(fits, "RoPE cannot turn {pairs} pairs in a head of {head_size}");
            positive("RoPE's magnitude", rope.magnitude)?;
            if let Some(long) = rope.long {
                self.constant("LongRoPE's frequencies", Some(long.frequencies), pairs)?;
                positive("LongRoPE's magnitude", long.magnitude)?;
                let first = self.graph.long_rope_after().unwrap_or(long.after);
                equal("the length at which LongRoPE starts", long.after, first)?;
            }
        }
        if let Some(scale) = op.position_scale {
            sizes("its position scale", &[scale.period])?;
        }
        positive("its scale", op.scale)?;
        positive("its cap", op.softcap.unwrap_or(1.0))?;
        self.constant("its sinks", op.sinks, op.q.width / head_size)
    }

    fn experts(&self, op: &Experts) -> Checked<usize> {
        let count = op.logits.width;
        require!((1..=count).contains(&op.used), "it uses {} of {count} experts", op.used);
        self.norm(op.norm, op.x.width)?;
        self.constant("its scales", op.scales, count)?;
        join(op.join)?;
        let each = |projection: Projection, cols| {
            let rows = self.matrix(projection.weight, cols)?;
            require!(rows % count == 0, "{rows} rows do not make {count} experts");
            self.constant("a bias", projection.bias, rows).map(|()| rows / count)
        };
        let inner = each(op.gate, op.x.width)?;
        equal("an expert's up rows", each(op.up, op.x.width)?, inner)?;
        each(op.down, inner)
    }

    fn delta(&mut self, op: &Delta) -> Checked<usize> {
        let heads = op.beta.width;
        sizes("it", &[op.key_heads, op.head_size])?;
        require!(
            heads.is_multiple_of(op.key_heads),
            "{heads} heads cannot share {} keys",
            op.key_heads
        );
        equal("its alpha's width", op.alpha.width, heads)?;
        equal("its input's width", op.qkv.width, (2 * op.key_heads + heads) * op.head_size)?;
        self.constant("its alpha's bias", Some(op.alpha_bias), heads)?;
        self.constant("its decay", Some(op.decay), heads)?;
        positive("its epsilon", op.epsilon)?;
        self.recurrence(op.state, heads * op.head_size * op.head_size)?;
        Ok(heads * op.head_size)
    }
}

fn join(gate: Gate) -> Checked {
    match gate {
        Gate::ClampedSilu { limit, .. } => positive("its gate's limit", limit),
        Gate::Silu | Gate::Gelu => Ok(()),
    }
}

impl Step {
    /// Whether a backend that was made for `graph` and `limits` may be given this step.
    pub fn check(&self, graph: &Graph, limits: &Limits, inputs: &[Vec<f32>]) -> Result<()> {
        self.fits(graph, limits, inputs).map_err(|why| Error::Config(format!("bad step: {why}")))
    }

    fn fits(&self, graph: &Graph, limits: &Limits, inputs: &[Vec<f32>]) -> Checked {
        require!((1..=limits.sequences).contains(&self.spans.len()), "too many spans, or none");
        for span in &self.spans {
            let end = span.position.saturating_add(span.len);
            require!(span.len > 0 && span.output_rows <= span.len, "a span is too short");
            require!(end <= limits.context, "a span ends at {end}, past the context");
            for pool in graph.caches.iter().map(Cache::pool) {
                let size = if pool == Pool::Full { limits.pages } else { limits.windowed_pages };
                let table = span.table(pool);
                require!(table.len() >= end.div_ceil(PAGE), "a page table is too short");
                require!(table.iter().all(|&page| (page as usize) < size), "no such page");
            }
            let slot = span.slots.to.max(span.slots.from.unwrap_or(0)) as usize;
            require!(graph.recurrences.is_empty() || slot < limits.slots, "no slot {slot}");
        }
        equal("the number of tokens", self.tokens.len(), self.count(Rows::Tokens))?;
        require!(self.tokens.len() <= limits.tokens, "too many tokens");
        require!(self.count(Rows::Outputs) <= limits.output_rows, "too many output rows");
        let tables = graph.nodes.iter().filter_map(|node| match node.op {
            Op::Embed { table } => Some(graph.weights[table].rows),
            _ => None,
        });
        let vocabulary = tables.min().unwrap_or(usize::MAX);
        for token in &self.tokens {
            let (&Token::Id(number) | &Token::Sampled(number)) = token;
            let end = if matches!(token, Token::Id(_)) { vocabulary } else { limits.output_rows };
            require!((number as usize) < end, "no token {token:?}");
        }
        equal("the number of inputs", inputs.len(), graph.inputs.len())?;
        graph.inputs.iter().zip(inputs).try_for_each(|(&id, floats)| {
            let value = graph.values[id];
            equal("an input's length", floats.len(), self.count(value.rows) * value.width)
        })
    }
}

//! A product for each head.

use cuca_graph::{HeadMatmul, Result};

use super::Context;
use crate::matmul::{self, Product, RowList, Side};
use crate::memory::{Buffer, Parts, Table};
use crate::pool::Pool;
use crate::simd::Simd;

impl<S: Simd> Context<'_, S> {
    pub(super) fn head_matmul(
        &self,
        op: &HeadMatmul,
        [prepared, inputs, _]: &mut [Buffer; 3],
        pool: &mut Pool,
    ) -> Result<()> {
        let (matrix, x, count) = (&self.matrices[op.weight], self.table(op.x), self.count);
        let (cols, width) = (matrix.weight.cols, matrix.weight.rows / op.heads);
        // [heads, rows, columns], so that a head's inputs are consecutive rows.
        let inputs = inputs.try_room(op.heads * count * cols)?;
        let parts = Parts::new(inputs, count * cols);
        pool.each(op.heads, |head, _| {
            let own = x.columns(head * (x.width / op.heads), cols);
            // SAFETY: a task has its own head.
            let rows = unsafe { parts.part(head, 0..count * cols) }.chunks_mut(cols);
            rows.enumerate().for_each(|(row, input)| input.copy_from_slice(own.row(row)));
        });
        let product = |head: usize| Product {
            main: Side { matrix, first_row: head * width, bias: None },
            up: None,
            width,
            tokens: RowList::Run(head * count..(head + 1) * count),
            place: (0, head * width),
        };
        let products: Vec<_> = (0..op.heads).map(product).collect();
        let x = (Table { data: inputs, stride: cols, width: cols }, op.heads * count);
        matmul::run(self.simd, (pool, prepared), x, None, &products, &self.out)
    }
}

//! Where a node's results go, by way of its epilogue.

use cuca_graph::Epilogue;

use crate::math::{activate, update};
use crate::memory::{Parts, Table};
use crate::simd::{Simd, vectorized};

pub struct Output<'a> {
    pub parts: Parts<'a>,
    pub width: usize,
    pub epilogue: Epilogue,
    /// The epilogue's operands.
    pub factor: Option<Table<'a>>,
    pub residual: Option<Table<'a>>,
}

impl<'a> Output<'a> {
    pub fn without_epilogue(data: &'a mut [f32], width: usize) -> Self {
        let parts = Parts::new(data, width);
        Self { parts, width, epilogue: Epilogue::default(), factor: None, residual: None }
    }

    /// Writes the epilogue of `y` from `column` on, and spoils `y`.
    ///
    /// # Safety
    /// No other task writes these columns of this row.
    #[inline(never)]
    pub unsafe fn write<S: Simd>(&self, simd: S, row: usize, column: usize, y: &mut [f32]) {
        let columns = column..column + y.len();
        // SAFETY: the caller's promise.
        let out = unsafe { self.parts.part(row, columns.clone()) };
        let Epilogue { activation, factor, scale, total_scale, .. } = self.epilogue;
        vectorized!(simd, {
            activate(activation, y);
            if let Some((factor, table)) = factor.zip(self.factor) {
                let x = table.row(row);
                let x = if x.len() == 1 { x } else { &x[columns.clone()] };
                let factors = &mut out[..x.len()];
                factors.copy_from_slice(x);
                activate(factor.activation, factors);
                match *factors {
                    [factor] => update!(value in y => value * factor),
                    _ => update!(value, factor in y, factors => value * factor),
                }
            }
            if let Some(table) = self.residual {
                for ((out, y), residual) in out.iter_mut().zip(&*y).zip(&table.row(row)[columns]) {
                    *out = (y * scale + residual) * total_scale;
                }
            } else {
                update!(_, value in out, y => value * scale * total_scale);
            }
        })
    }
}

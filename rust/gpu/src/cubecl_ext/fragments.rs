//! Turns a fragment of sums into the left side of a product, where a driver allows that.
//!
//! CubeCL 0.11.4 declares `cmma::cast_with_ident` with a reference and expands it with a value, so no
//! kernel can call it.

use cubecl::cmma::{Matrix, MatrixExpand, MatrixIdent, Plane, cast_with_ident};
use cubecl::prelude::*;
use half::f16;

pub fn as_left(_sums: &Matrix<f16>) -> Matrix<f16> {
    cubecl::unexpanded!()
}

pub mod as_left {
    use super::*;

    pub fn expand(scope: &Scope, sums: &MatrixExpand<f16, Plane>) -> MatrixExpand<f16, Plane> {
        cast_with_ident::expand::<f16, f16, Plane>(scope, sums.clone_unchecked(), MatrixIdent::A)
    }
}

//! `_native.Footprint` and `pool_needs`: the memory that a plan counts.

use std::collections::{BTreeMap, BTreeSet};

use cuca_graph::{Limits, pools};
use pyo3::prelude::*;
use pythonize::pythonize;

use crate::errors::guard;
use crate::graph::{Description, read};

#[pyclass(frozen)]
struct Footprint(cuca_graph::Footprint);

#[pymethods]
impl Footprint {
    /// `constants` are their lengths.
    #[new]
    fn new(
        description: &Bound<'_, PyAny>,
        constants: Vec<usize>,
        host_nodes: BTreeSet<usize>,
    ) -> PyResult<Self> {
        let constants = constants.into_iter().map(|len| vec![0.0; len]).collect();
        let graph = read::<Description>(description)?.outline(constants)?;
        guard(|| graph.check_shapes().map(|()| Self(cuca_graph::Footprint::of(graph, &host_nodes))))
    }

    fn sizes<'py>(&self, limits: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize(limits.py(), &self.0.sizes(&read(limits)?))?)
    }

    fn tables(&self) -> BTreeMap<usize, u128> {
        self.0.tables.clone()
    }

    fn cacheable(&self) -> u128 {
        self.0.cacheable
    }

    fn pinned(&self) -> (u128, u128) {
        self.0.pinned()
    }

    fn largest_page(&self) -> usize {
        self.0.largest_page()
    }
}

/// What the scheduler needs of each pool that follows from the other `limits`.
#[pyfunction]
fn pool_needs<'py>(
    limits: &Bound<'py, PyAny>,
    window: Option<usize>,
    recurrent: bool,
    draft_tokens: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, limits) = (limits.py(), read::<Limits>(limits)?);
    let needs = BTreeMap::from([
        ("windowed_pages", pools::windowed_pages(&limits, window)),
        ("slots", pools::slots(&limits, recurrent)),
        ("output_rows", pools::output_rows(&limits, draft_tokens)),
    ]);
    Ok(pythonize(py, &needs)?)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(pool_needs, module)?)?;
    module.add_class::<Footprint>()
}

//! Kernel arguments whose scalars a launch may turn into constants of the kernel's code.
//!
//! On Vulkan, CubeCL keeps scalars in a buffer. So a kernel waits for memory before it knows any address,
//! which on an H100 costs about 0.5 µs.

use std::ops::{Deref, DerefMut};

use cubecl::prelude::*;

/// A `T`, launched as `(its launch argument, whether to bake)`.
pub struct Baked<T>(T);

/// What baking adds to a kernel's key: the lists of [`bakes`], or nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Known {
    pub sizes: Vec<usize>,
    pub usual: Vec<bool>,
}

pub trait Bakes: LaunchArg {
    fn known(argument: &Self::RuntimeArg) -> Known;
    fn bake(known: &Known, expanded: &mut Self::ExpandType);
}

/// `bakes!(Type: [sizes], [field = usual value])`. Each value of a size is another kernel, so it must be one
/// that layers share. A field that may differ by layer is baked only where it has its usual value.
macro_rules! bakes {
    ($type:ty: [$($($size:ident).+),*], [$($($field:ident).+ = $usual:literal),*]) => {
        impl $crate::cubecl_ext::baked::Bakes for $type {
            fn known(argument: &Self::RuntimeArg) -> $crate::cubecl_ext::baked::Known {
                $crate::cubecl_ext::baked::Known {
                    sizes: vec![$(argument.$($size).+),*],
                    usual: vec![$(argument.$($field).+ == $usual),*],
                }
            }

            #[allow(unused_mut, unused_variables, reason = "either list may be empty")]
            fn bake(known: &$crate::cubecl_ext::baked::Known, expanded: &mut Self::ExpandType) {
                let (mut sizes, mut usual) = (known.sizes.iter(), known.usual.iter());
                $(if let Some(&size) = sizes.next() {
                    expanded.$($size).+ = size.into();
                })*
                $(if usual.next() == Some(&true) {
                    expanded.$($field).+ = $usual.into();
                })*
            }
        }
    };
}
pub(crate) use bakes;

impl<T: CubeType> CubeType for Baked<T> {
    type ExpandType = T::ExpandType;
}

impl<T: Bakes> LaunchArg for Baked<T> {
    type RuntimeArg = (T::RuntimeArg, bool);
    type CompilationArg = (T::CompilationArg, Known);

    fn register(
        (argument, bake): Self::RuntimeArg,
        launcher: &mut KernelLauncher,
    ) -> Self::CompilationArg {
        let known = if bake { T::known(&argument) } else { Known::default() };
        (T::register(argument, launcher), known)
    }

    fn expand(
        (argument, known): &Self::CompilationArg,
        builder: &mut KernelBuilder,
    ) -> T::ExpandType {
        let mut expanded = T::expand(argument, builder);
        T::bake(known, &mut expanded);
        expanded
    }
}

impl<T> Deref for Baked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Baked<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

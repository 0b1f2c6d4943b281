//! Tensors of rank 3 on burn's stock operations.
//!
//! burn compiles a kernel anew for each rank, layout, vector width and small size that it meets, at
//! up to a second each. So elementwise work runs on flat, padded storage, and whatever is not laid
//! out that way first goes through one strided copy.

use std::ops::Range;

use crate::cubecl_ext::waiting::block_on;
use burn_backend::cubecl::dtype_to_storage_type;
use burn_backend::ops::{FloatTensorOps, IntTensorOps};
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{DType, Slice};
use burn_cubecl::CubeBackend as Burn;
use burn_cubecl::tensor::CubeTensor;
use burn_std::Metadata;
use cubecl::Device;
use cubecl::bytes::Bytes;
use cubecl::server::{Handle, IoError, ServerError};
use cubek::matmul::definition::MatmulElems;
use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;
use cuca_graph::{Error, Result};

pub type Shape = [usize; 3];

/// Elements that fill a cube on any device. Storage is padded to a multiple of it.
pub const PADDING: usize = 2048;
/// From this many elements on, broadcasting within the kernel is worth another variant of it.
const LARGE: usize = 1 << 20;

/// burn sees a fourth axis of length 1, which keeps CUDA and HIP from padding rows to a pitch.
#[derive(Clone)]
pub struct Tensor(CubeTensor);

impl Tensor {
    pub fn from_handle(device: &Device, handle: Handle, dtype: DType, shape: Shape) -> Self {
        let (client, [a, b, c]) = (device.client(), shape);
        Self(CubeTensor::new_contiguous(client, device.clone(), [a, b, c, 1].into(), handle, dtype))
    }

    /// Uninitialised.
    pub fn empty(device: &Device, dtype: DType, shape: Shape) -> Self {
        let handle = device.client().empty(padded(shape) * dtype.size());
        Self::from_handle(device, handle, dtype, shape)
    }

    pub fn floats(device: &Device, shape: Shape, values: impl IntoIterator<Item = f32>) -> Self {
        Self::words(device, shape, values.into_iter().map(f32::to_bits)).with_dtype(DType::F32)
    }

    pub fn words(device: &Device, shape: Shape, values: impl IntoIterator<Item = u32>) -> Self {
        let mut words: Vec<u32> = values.into_iter().collect();
        assert_eq!(words.len(), shape.iter().product::<usize>(), "values for the shape {shape:?}");
        words.resize(padded(shape), 0);
        let handle = device.client().create(Bytes::from_elems(words));
        Self::from_handle(device, handle, DType::U32, shape)
    }

    /// For [`Self::select`] and [`Self::put`].
    pub fn indices(device: &Device, indices: impl IntoIterator<Item = usize>) -> Self {
        let indices: Vec<u32> = indices.into_iter().map(|index| index as u32).collect();
        Self::words(device, [1, 1, indices.len()], indices)
    }

    /// Waits for an f32 tensor's values.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let bytes = block_on(self.0.client.read_async(vec![self.dense().0.handle]))
            .map_err(failure)?
            .remove(0);
        let values = bytes.chunks_exact(4).take(self.len());
        Ok(values.map(bytemuck::pod_read_unaligned).collect())
    }

    /// Whether the allocation and the kernels that made this tensor succeeded.
    pub fn check(&self) -> Result<()> {
        self.0.client.check([&self.0.handle]).map_err(failure)
    }

    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub fn shape(&self) -> Shape {
        [0, 1, 2].map(|axis| self.0.meta.shape()[axis])
    }

    pub fn len(&self) -> usize {
        self.0.meta.num_elements()
    }

    /// The same bits as another type of that size.
    pub fn with_dtype(mut self, dtype: DType) -> Self {
        self.0.dtype = dtype;
        self
    }

    fn strides(&self) -> Shape {
        [0, 1, 2].map(|axis| self.0.meta.strides()[axis])
    }

    fn with_layout(&self, shape: &[usize], strides: &[usize]) -> CubeTensor {
        CubeTensor { meta: Box::new(Metadata::new(shape, strides)), ..self.0.clone() }
    }

    fn view(&self, [a, b, c]: Shape, [x, y, z]: Shape) -> Self {
        Self(self.with_layout(&[a, b, c, 1], &[x, y, z, 1]))
    }

    fn is_contiguous(&self) -> bool {
        let (shape @ [_, b, c], strides) = (self.shape(), self.strides());
        (0..3).all(|axis| shape[axis] == 1 || strides[axis] == [b * c, c, 1][axis])
    }

    fn copy(&self) -> Self {
        Self::empty(self.device(), self.0.dtype, self.shape()).assign(0, 0, self)
    }

    /// Contiguous, and with the padding that [`Self::flat`] needs.
    fn dense(&self) -> Self {
        let room = self.0.handle.size_in_used() as usize / self.0.dtype.size();
        if self.is_contiguous() && room >= padded(self.shape()) {
            self.clone()
        } else {
            self.copy()
        }
    }

    fn flat(&self) -> CubeTensor {
        self.dense().with_layout(&[padded(self.shape())], &[1])
    }

    fn from_flat(flat: CubeTensor, shape @ [_, b, c]: Shape) -> Self {
        Self(flat).view(shape, [b * c, c, 1])
    }

    /// The first elements in another shape.
    pub fn reshape(&self, shape: Shape) -> Self {
        assert!(shape.iter().product::<usize>() <= self.len(), "{:?} as {shape:?}", self.shape());
        Self::from_flat(if self.is_contiguous() { self.0.clone() } else { self.copy().0 }, shape)
    }

    pub fn swap(&self, first: usize, second: usize) -> Self {
        let mut swapped = self.clone();
        swapped.0.meta.swap(first, second);
        swapped
    }

    /// Repeats axes of length 1.
    pub fn expand(&self, shape: Shape) -> Self {
        let (own, strides) = (self.shape(), self.strides());
        assert!((0..3).all(|axis| [1, shape[axis]].contains(&own[axis])), "{own:?} to {shape:?}");
        self.view(
            shape,
            [0, 1, 2].map(|axis| if own[axis] == shape[axis] { strides[axis] } else { 0 }),
        )
    }

    fn slices(&self, axis: usize, range: Range<usize>) -> Vec<Slice> {
        let mut slices: Vec<Slice> = self.0.meta.shape().iter().map(|&n| (0..n).into()).collect();
        slices[axis] = range.into();
        slices
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        Self(Burn::float_slice(self.0.clone(), &self.slices(axis, range)))
    }

    /// Overwrites a part, from `start` on along `axis`.
    fn assign(self, axis: usize, start: usize, part: &Self) -> Self {
        let slices = self.slices(axis, start..start + part.shape()[axis]);
        let ([a, b, c], [x, y, z]) = (part.shape(), part.strides());
        // A last stride of 0 makes burn take its general kernel, whatever the other strides are.
        Self(Burn::float_slice_assign(
            self.0,
            &slices,
            part.with_layout(&[a, b, c, 1], &[x, y, z, 0]),
        ))
    }

    /// Joins parts along an axis of this total length, holding one part at a time.
    pub fn join(axis: usize, total: usize, parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts = parts.into_iter().peekable();
        let first = parts.peek().expect("a join has parts");
        let mut shape = first.shape();
        if std::mem::replace(&mut shape[axis], total) == total {
            return first.clone();
        }
        let whole = Self::empty(first.device(), first.0.dtype, shape);
        let joined = parts.fold((whole, 0), |(whole, start), part| {
            (whole.assign(axis, start, &part), start + part.shape()[axis])
        });
        joined.0
    }

    fn as_indices(&self) -> CubeTensor {
        self.reshape([1, 1, self.len()]).with_layout(&[self.len()], &[1])
    }

    pub fn select(&self, axis: usize, indices: &Self) -> Self {
        Self(Burn::float_select(self.0.clone(), axis, indices.as_indices()))
    }

    /// Writes or adds `rows` at these indices of axis 1: in place, unless the tensor has a clone.
    pub fn put(self, indices: &Self, rows: &Self, how: IndexingUpdateOp) -> Self {
        Self(Burn::float_select_assign(self.0, 1, indices.as_indices(), rows.0.clone(), how))
    }

    /// An elementwise operation. A second handle keeps it from running in place, as another kernel.
    pub fn map(&self, operation: impl FnOnce(CubeTensor) -> CubeTensor) -> Self {
        let flat = self.flat();
        Self::from_flat(operation(flat.clone()), self.shape())
    }

    /// An elementwise operation on two tensors, broadcast to one shape.
    pub fn zip(&self, other: &Self, operation: fn(CubeTensor, CubeTensor) -> CubeTensor) -> Self {
        let shape = [0, 1, 2].map(|axis| self.shape()[axis].max(other.shape()[axis]));
        if self.shape() != other.shape() && shape.iter().product::<usize>() >= LARGE {
            let [left, right] = [self, other].map(|side| side.reshape(side.shape()));
            return Self(operation(left.0.clone(), right.0.clone()));
        }
        let right = other.expand(shape).flat();
        self.expand(shape).map(|left| operation(left, right.clone()))
    }

    pub fn cast(&self, dtype: DType) -> Self {
        self.map(|x| burn_cubecl::kernel::cast(x, dtype))
    }

    pub fn clamp(&self, low: f32, high: f32) -> Self {
        self.map(|x| Burn::float_clamp(x, low.into(), high.into()))
    }

    pub fn mask(&self, bits: u32) -> Self {
        self.map(|x| Burn::bitwise_and_scalar(x, bits.into()))
    }

    /// Along the last axis, which keeps a length of 1.
    pub fn max(&self) -> Self {
        let [a, b, c] = self.shape();
        let rows = self.reshape([a, b, c]).with_layout(&[a * b, c], &[c, 1]);
        Self::from_flat(Burn::float_max_dim(rows, 1), [a, b, 1])
    }

    /// Along the last axis, which keeps a length of 1.
    pub fn sum(&self) -> Self {
        let [a, b, c] = self.shape();
        let ones = Self::floats(self.device(), [1, 1, c], vec![1.0; c]);
        self.reshape([1, a * b, c]).dot(&ones).reshape([a, b, 1])
    }

    /// [batch, m, k] and [batch, n, k] give [batch, m, n].
    ///
    /// `float_matmul` would round to TF32 on NVIDIA's matrix units, so this names burn's plain kernel.
    pub fn dot(&self, other: &Self) -> Self {
        let ([batch, m, k], n) = (self.shape(), other.shape()[1]);
        assert_eq!(other.shape(), [batch, n, k], "a product with {:?}", self.shape());
        // The kernel spreads a plane's lanes over `m`.
        if m < n && m < 32 {
            return other.dot(self).swap(1, 2);
        }
        let left = self.reshape([batch, m, k]).with_layout(&[batch, m, k], &[m * k, k, 1]);
        let right = other.reshape([batch, n, k]).with_layout(&[batch, k, n], &[n * k, 1, k]);
        let out = Self::empty(self.device(), DType::F32, [batch, m, n]);
        let f32 = dtype_to_storage_type(DType::F32);
        cubek::matmul::launch::launch_ref(
            &Strategy::Naive.into(),
            &out.0.client,
            InputBinding::new(left.binding(), f32),
            InputBinding::new(right.binding(), f32),
            out.with_layout(&[batch, m, n], &[m * n, n, 1]).binding(),
            &mut MatmulElems::from_single_dtype(f32),
        )
        .expect("burn's matrix product");
        out
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident: $tensors:ident $scalar:ident),*) => {$(
        impl std::ops::$trait<&Tensor> for Tensor {
            type Output = Tensor;
            fn $method(self, other: &Tensor) -> Tensor {
                self.zip(other, Burn::$tensors)
            }
        }
        impl std::ops::$trait<f32> for Tensor {
            type Output = Tensor;
            fn $method(self, other: f32) -> Tensor {
                self.map(|x| Burn::$scalar(x, other.into()))
            }
        }
    )*};
}

arithmetic!(
    Add add: float_add float_add_scalar,
    Sub sub: float_sub float_sub_scalar,
    Mul mul: float_mul float_mul_scalar,
    Div div: float_div float_div_scalar
);

fn padded(shape: Shape) -> usize {
    shape.iter().product::<usize>().max(1).next_multiple_of(PADDING)
}

/// CubeCL's error, traced to its first cause.
pub fn failure(error: ServerError) -> Error {
    match error {
        ServerError::Unwritten { root, .. } => failure(*root),
        ServerError::Several { mut errors, .. } if !errors.is_empty() => failure(errors.remove(0)),
        ServerError::Io(IoError::OutOfMemory { size, .. } | IoError::BufferTooBig { size, .. }) => {
            let message = format!(
                "the GPU could not allocate {size} bytes: lower context_length or gpu_layers"
            );
            Error::OutOfMemory { message, needed: size, available: None }
        }
        error => {
            let text = error.to_string();
            let cause = text.split("Backtrace:").next().unwrap_or_default();
            Error::Device(format!("the GPU failed: {}", cause.trim()))
        }
    }
}

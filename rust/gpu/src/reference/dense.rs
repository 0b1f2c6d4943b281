//! Operations without state: activations, epilogues, norms, products and experts.

use burn_backend::ops::FloatTensorOps;
use burn_backend::tensor::IndexingUpdateOp::Add;
use burn_cubecl::CubeBackend as Burn;
use cuca_graph::{
    Activation, Choice, Epilogue, Experts, Gate, HeadMatmul, Matmul, Norm, Projection, Result,
    Route,
};

use super::Reference;
use super::tensor::Tensor;

pub fn sigmoid(x: Tensor) -> Tensor {
    ((x * -1.0).map(Burn::float_exp) + 1.0).map(Burn::float_recip)
}

pub fn softplus(x: Tensor) -> Tensor {
    let tail = (x.map(Burn::float_abs) * -1.0).map(Burn::float_exp).map(Burn::float_log1p);
    x.clamp(0.0, f32::MAX) + &tail
}

/// Both uses of tanh go through the sigmoid, since some drivers' tanh is NaN far from zero.
pub fn activate(x: Tensor, activation: Option<Activation>) -> Tensor {
    match activation {
        None => x,
        Some(Activation::Sigmoid) => sigmoid(x),
        Some(Activation::Softplus) => softplus(x),
        Some(Activation::SquaredRelu) => (x.map(Burn::float_abs) + &x) * 0.5 * &x,
        Some(Activation::Silu) => sigmoid(x.clone()) * &x,
        Some(Activation::Gelu) => {
            let cubic = (x.clone() * &x * 0.044715 + 1.0) * &x;
            sigmoid(cubic * (8.0 / std::f32::consts::PI).sqrt()) * &x
        }
        Some(Activation::ExactGelu) => {
            ((x.clone() * std::f32::consts::FRAC_1_SQRT_2).map(Burn::float_erf) + 1.0) * 0.5 * &x
        }
        Some(Activation::Softcap(cap)) => (sigmoid(x * (2.0 / cap)) + -0.5) * (2.0 * cap),
    }
}

fn join(gate: Gate, g: Tensor, u: Tensor) -> Tensor {
    match gate {
        Gate::Silu => activate(g, Some(Activation::Silu)) * &u,
        Gate::Gelu => activate(g, Some(Activation::Gelu)) * &u,
        Gate::CappedSilu { gate, up } => {
            let capped = |x, cap| activate(x, Some(Activation::Softcap(cap)));
            sigmoid(g.clone()) * &capped(g, gate) * &capped(u, up)
        }
        Gate::ClampedSilu { alpha, limit } => {
            let g = g.clamp(f32::MIN, limit);
            sigmoid(g.clone() * alpha) * &g * &(u.clamp(-limit, limit) + 1.0)
        }
    }
}

impl Reference {
    pub(super) fn epilogue(&self, y: Tensor, epilogue: &Epilogue) -> Tensor {
        let scaled = |y: Tensor, scale: f32| if scale == 1.0 { y } else { y * scale };
        let mut y = activate(y, epilogue.activation);
        if let Some(factor) = epilogue.factor {
            y = y * &activate(self.operand(factor.x), factor.activation);
        }
        y = scaled(y, epilogue.scale);
        if let Some(residual) = epilogue.residual {
            y = y + &self.operand(residual);
        }
        scaled(y, epilogue.total_scale)
    }

    pub(super) fn norm(&self, x: Tensor, norm: Option<Norm>) -> Tensor {
        let Some(Norm { group, gain, epsilon }) = norm else { return x };
        let groups = x.reshape([1, x.len() / group, group]);
        let mean = (groups.clone() * &groups).sum() * (1.0 / group as f32);
        let mut y = groups / &(mean + epsilon).map(Burn::float_sqrt);
        if let Some(gain) = gain {
            let gain = &self.constants[gain];
            y = y.reshape([1, x.len() / gain.len(), gain.len()]) * gain;
        }
        y.reshape(x.shape())
    }

    pub(super) fn matmul(&self, op: &Matmul) -> Tensor {
        let x = self.norm(self.operand(op.x), op.norm);
        let rows = |id: &usize| self.graph.weights[*id].rows;
        let width = op.weights.iter().map(rows).sum();
        let products = op.weights.iter().map(|id| self.weights[id].multiply(&x, 0..rows(id)));
        let mut y = Tensor::join(2, width, products);
        if let Some(bias) = op.bias {
            y = y + &self.constants[bias];
        }
        match op.gate {
            Some(gate) => join(gate, y.slice(2, 0..width / 2), y.slice(2, width / 2..width)),
            None => y,
        }
    }

    pub(super) fn head_matmul(&self, op: &HeadMatmul) -> Tensor {
        let (x, weight) = (self.operand(op.x), &self.graph.weights[op.weight]);
        let (size, rows) = (op.x.width / op.heads, weight.rows / op.heads);
        let products = (0..op.heads).map(|head| {
            let x = x.slice(2, head * size..head * size + weight.cols);
            self.weights[&op.weight].multiply(&x, head * rows..(head + 1) * rows)
        });
        Tensor::join(2, weight.rows, products)
    }

    pub(super) fn route(&self, op: &Route) -> Result<Tensor> {
        let (logits, count) = (self.operand(op.logits).to_vec()?, op.logits.width);
        let mut shares = vec![0.0; logits.len()];
        for (logits, shares) in logits.chunks(count).zip(shares.chunks_mut(count)) {
            op.shares(&self.graph, logits, shares);
        }
        Ok(Tensor::floats(&self.device, [1, logits.len() / count, count], shares))
    }

    /// The host routes, since it must know which experts to launch.
    pub(super) fn experts(&self, op: &Experts) -> Result<Tensor> {
        let (x, count) = (self.norm(self.operand(op.x), op.norm), op.logits.width);
        let mut routed = vec![Vec::new(); count];
        let mut chosen = vec![Choice::default(); op.used];
        for (row, logits) in self.operand(op.logits).to_vec()?.chunks_exact(count).enumerate() {
            op.choose(&self.graph, logits, &mut chosen);
            chosen.iter().for_each(|choice| routed[choice.expert].push((row, choice.share)));
        }
        let height = |part: Projection| self.graph.weights[part.weight].rows / count;
        let shape = [1, x.shape()[1], height(op.down)];
        let mut sum = Tensor::floats(&self.device, shape, vec![0.0; shape[1] * shape[2]]);
        for (expert, routed) in routed.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let project = |part: Projection, x: &Tensor| {
                let rows = expert * height(part)..(expert + 1) * height(part);
                let y = self.weights[&part.weight].multiply(x, rows.clone());
                match part.bias {
                    Some(bias) => y + &self.constants[bias].slice(2, rows),
                    None => y,
                }
            };
            let rows = Tensor::indices(&self.device, routed.iter().map(|route| route.0));
            let shares = routed.iter().map(|route| route.1);
            let shares = Tensor::floats(&self.device, [1, routed.len(), 1], shares);
            let x = x.select(1, &rows);
            let hidden = match op.gate {
                Some(gate) => join(op.join, project(gate, &x), project(op.up, &x)),
                None => activate(project(op.up, &x), Some(Activation::SquaredRelu)),
            };
            sum = sum.put(&rows, &(project(op.down, &hidden) * &shares), Add);
        }
        Ok(sum)
    }
}

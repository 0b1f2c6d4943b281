//! A mock device that runs nothing, and writes out the source of each kernel launched on it.
//!
//! It takes the kernels for a card that we do not have through CubeCL's code generator, and checks
//! them against that card's limits. Tests reach it as the device `source:CARD`, which no
//! `LocalDevice` names. Every read gives zeros. The file `submissions` gets a line for each submission,
//! with the number of its launches.

mod cards;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use cubecl::device::DeviceId;
use cubecl::prelude::Client;
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::shared::CppCompiler;
use cubecl_cpp::target::{Cuda, Hip, Metal, Target};
use cuca_graph::{Error, Result};

use crate::cubecl_ext::idle::{self, Event};
use cards::{Card, NAMES};

const DEVICE_TYPE: u16 = 31;

/// Each kernel is written to `folder` as `NAME.EXTENSION`, or as `NAME.error`, unless it is there.
pub fn open(name: &str, folder: Option<&Path>) -> Result<(Client, super::Card)> {
    let (Some(index), Some(folder)) = (NAMES.iter().position(|card| card.0 == name), folder) else {
        return Err(Error::Config(format!("`source:` needs one of {NAMES:?}, and a cache_dir")));
    };
    crate::cubecl_ext::cache::configure();
    let (card, folder) = (Card::named(name), folder.to_owned());
    let mut log = File::create(folder.join("submissions")).ok();
    let client = idle::client(
        DeviceId::new(DEVICE_TYPE, index as u16),
        card.runtime,
        (card.properties.clone(), card.target.clone()),
        Box::new(move |event| match event {
            Event::Kernel(kernel, bindings) => write(&card, &folder, &*kernel, bindings),
            Event::Submitted(launches) => drop(log.as_mut().map(|log| writeln!(log, "{launches}"))),
        }),
    );
    let version = name.strip_prefix("sm_").and_then(|version| version.parse::<i32>().ok());
    let compute_capability = version.map(|version| (version / 10, version % 10));
    Ok((client, super::Card { compute_capability, ..Default::default() }.of_class(NAMES[index].1)))
}

fn write(card: &Card, folder: &Path, kernel: &dyn CubeKernel, bindings: usize) {
    let (id, path) = (kernel.id(), kernel.name().split('<').next().unwrap_or_default());
    let name = path.rsplit("::").next().unwrap_or_default();
    let extension = match card.language {
        Target::Metal => "metal",
        Target::Hip => "hip",
        Target::Cuda => "cu",
    };
    let file = folder.join(format!("{name}-{:08x}.{extension}", id.stable_hash() as u32));
    if file.exists() {
        return;
    }
    let _ = match Error::catch(Error::Device, || generate(card, kernel, bindings)) {
        Ok(source) => std::fs::write(file, source),
        Err(error) => {
            std::fs::write(file.with_extension("error"), format!("{error}\n{}", id.stable_format()))
        }
    };
}

fn generate(card: &Card, kernel: &dyn CubeKernel, bindings: usize) -> Result<String> {
    let Card { language, properties, options, .. } = card;
    if let Some(written_by_hand) = kernel.source() {
        return Ok(written_by_hand.source);
    }
    let code = match language {
        Target::Metal => CppCompiler::<Metal>::default().compile(kernel.define(), options),
        Target::Hip => CppCompiler::<Hip>::default().compile(kernel.define(), options),
        Target::Cuda => CppCompiler::<Cuda>::default().compile(kernel.define(), options),
    };
    let code = code.map_err(|error| Error::Device(error.to_string()))?;
    let (units, most) = (kernel.id().cube_dim.num_elems(), &properties.hardware);
    let needs = [
        ("bytes of shared memory", code.shared_memory_size, most.max_shared_memory_size),
        ("units", units as usize, most.max_units_per_cube as usize),
        ("buffers", bindings, most.max_bindings as usize),
    ];
    match needs.iter().find(|(_, needed, most)| needed > most) {
        Some((what, needed, most)) => Err(Error::Device(format!("{needed} {what}, of {most}"))),
        None => Ok(code.source),
    }
}

//! The guest image, as `chock image build` makes it, but with its packages installed first.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::Result;
use chock_image::{Architecture, BuildOptions, Error, Image};

use crate::cross::Target;
use crate::packages::{self, Purpose};
use crate::process::{Run, Tethered, this_program};

pub fn main(target: &Target) -> Result<u8> {
    println!("{}", ensure(target.arch)?.kernel_path().display());
    Ok(0)
}

pub fn ensure(architecture: Architecture) -> Result<Image> {
    if let Some(image) = cached(architecture)? {
        return Ok(image);
    }
    if architecture != Architecture::NATIVE {
        packages::ensure(&[Purpose::Cross])?;
    }
    let options = BuildOptions { source: prepare()?, architecture, ..BuildOptions::default() };
    Ok(chock_image::build(&options, chock_image::progress_on_stderr())?)
}

/// Starts the build on whatever processor time is spare. [`ensure`] waits for it, and builds again if it has failed.
pub fn start_early() -> Result<Option<Tethered>> {
    if cached(Architecture::NATIVE)?.is_some() {
        return Ok(None);
    }
    prepare()?;
    let mut build = Command::new("nice");
    build.arg("-n19").arg(this_program()?).arg("image").stdout(Stdio::null()).stderr(Stdio::null()).start().map(Some)
}

fn cached(architecture: Architecture) -> Result<Option<Image>> {
    match Image::open_for(architecture, &chock_image::cache_directory()?) {
        Err(Error::Missing { .. } | Error::Mismatched { .. } | Error::Damaged { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// Returns the kernel's source, unless it is Debian's.
fn prepare() -> Result<Option<PathBuf>> {
    let source = std::env::var_os("CHOCK_KERNEL_SOURCE").map(PathBuf::from);
    packages::ensure(if source.is_some() {
        &[Purpose::KernelTools]
    } else {
        &[Purpose::KernelTools, Purpose::KernelSource]
    })?;
    eprintln!("xtask: the guest kernel is built once, which takes about 25 minutes of one processor's time");
    Ok(source)
}

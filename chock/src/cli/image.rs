//! `chock image`: the guest's kernel.

use std::path::PathBuf;

use chock_image::BuildOptions;

use super::say;
use crate::error::{Error, Result};

#[derive(Debug, clap::Subcommand)]
pub enum Image {
    /// Build the guest kernel, unless it is in the cache already; this makes no container image
    Build {
        /// A Linux source tree or tarball [default: Debian's linux-source-6.12]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
        /// How many compilers to run at once [default: one per processor]
        #[arg(long, value_name = "COUNT")]
        jobs: Option<std::num::NonZeroUsize>,
        /// Build it even if it is in the cache
        #[arg(long)]
        force: bool,
    },
}

impl Image {
    pub fn perform(self) -> Result<u8> {
        let Self::Build { source, jobs, force } = self;
        let image = chock_image::build(
            &BuildOptions { source, jobs, force, ..BuildOptions::default() },
            chock_image::progress_on_stderr(),
        )
        .map_err(|error| Error::in_layer("image", error))?;
        say(format_args!(
            "the guest image is ready: Linux {} in {}",
            image.linux_version(),
            image.kernel_path().display()
        ));
        Ok(0)
    }
}

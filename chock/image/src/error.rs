//! Why the guest image could not be built or used.

use std::path::PathBuf;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("open the guest image in {cache}: there is none; run `chock image build`")]
    Missing { cache: PathBuf },
    #[error("open the guest image in {cache}: it was built for another version of chock; run `chock image build`")]
    Mismatched { cache: PathBuf },
    #[error("open the guest image {path}: it is damaged ({cause}); run `chock image build`")]
    Damaged { path: PathBuf, cause: String },
    #[error("find the cache directory: neither XDG_CACHE_HOME nor HOME is an absolute path; set one")]
    NoCache,
    #[error(
        "read the kernel source {path}: {cause}; install Debian's linux-source-6.12, or name a tarball or tree of \
         Linux 6.12 with `--source`"
    )]
    Source { path: PathBuf, cause: String },
    #[error("build the guest kernel: tools are missing; install these packages (Debian's names): {}", .0.join(" "))]
    MissingTools(Vec<&'static str>),
    #[error("configure the guest kernel: these lines did not take effect: {}; use the source of Linux 6.12", .0.join(", "))]
    Configuration(Vec<String>),
    #[error("build the guest kernel: `{command}` failed; its output is in {log}, and ends:\n{tail}")]
    Tool { command: String, log: PathBuf, tail: String },
    #[error("format a scratch disk of {0} bytes: it must be between 16 MiB and 8 TiB")]
    ScratchSize(u64),
    #[error(
        "format a scratch disk: this filesystem has no sparse files, as eCryptfs has none, and would write all {0} bytes; \
         set CHOCK_HOME to another"
    )]
    NoHoles(u64),
    #[error(transparent)]
    Io(#[from] chock_common::Failed),
}

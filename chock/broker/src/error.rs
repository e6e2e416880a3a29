//! Why a broker could not be set up.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {what} from {from}: {cause}; {remedy}")]
    Secret { what: String, from: String, cause: String, remedy: &'static str },
    #[error("cannot read authorities from {}: {cause}; name a PEM file of certificates", path.display())]
    CaFile { path: PathBuf, cause: String },
    #[error(
        "cannot verify the hosts of secrets: this machine trusts no authority; install ca-certificates or pass --ca-file"
    )]
    NoAuthorities,
    #[error("cannot publish port {port}: {cause}; stop what holds it on the host, or publish another")]
    Publish { port: u16, cause: io::Error },
    #[error("cannot make the sandbox's certificates: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

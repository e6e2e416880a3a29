//! One piece of work for a fork of the spawner, which may enter namespaces and a jail for it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chock_common::Context as _;
use chock_confine::identity::Identity;
use chock_confine::process::{self, Namespaces};
use chock_confine::procfs::Proc;
use chock_confine::users;
use chock_wire::packet;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Role;
use crate::error::{Error, ErrorKind, Result, printable};

const MAX_ANSWER_BYTES: u64 = 1 << 30;

/// Returns once the process has ended. It has copies of `descriptors` until then.
pub fn run<A: DeserializeOwned>(role: Role, request: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> Result<A> {
    let (requests, inner) = packet::pair().doing("create a socket pair")?;
    let (answers, answering) = io::pipe().doing("create a pipe")?;
    packet::send_value(&requests, request, descriptors).doing("pass a request on")?;
    let launcher = super::spawn(role, &[inner.as_fd(), answering.as_fd()])?;
    drop(answering);
    let mut answer = Vec::new();
    answers.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).doing("hear from a helper")?;
    drop(launcher);
    match postcard::from_bytes::<std::result::Result<A, String>>(&answer) {
        Ok(answer) => answer.map_err(|cause| Error::new(ErrorKind::Io, printable(&cause, 2048))),
        Err(_) => Err(Error::new(ErrorKind::Io, format_args!("the {} was killed, or ran out of memory", role.name))),
    }
}

/// The body of a role for [`run`].
pub fn serve<Q: DeserializeOwned, A: Serialize>(given: Vec<OwnedFd>, act: fn(Q, Vec<OwnedFd>) -> Result<A>) {
    let Ok([requests, answering]) = <[OwnedFd; 2]>::try_from(given) else { return };
    let work = move || {
        let attempt = || {
            process::die_with_parent()?;
            let (request, descriptors) = packet::receive_value(&requests).doing("read a request")?;
            act(request, descriptors)
        };
        let answer = postcard::to_stdvec(&attempt().map_err(|error| error.to_string()));
        i32::from(File::from(answering).write_all(&answer.unwrap_or_default()).is_err())
    };
    // This process heeds the signal that ends it, while its child works.
    _ = process::fork(Namespaces::empty(), work).and_then(|child| child.watch_over());
}

/// The identity that an errand needs to reach the files of a sandbox's other users. Root has them in reach as it is.
pub fn for_all_users() -> Result<Option<Identity>> {
    let identity = Identity::of_this_process()?;
    Ok(if identity.privileged { None } else { Some(identity.with_all_users()?) })
}

/// For the errand that was given that identity.
pub fn become_all_users(identity: Identity) -> Result<()> {
    Ok(users::enter(identity, &Proc::open()?)?)
}

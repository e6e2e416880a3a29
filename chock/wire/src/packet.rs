//! Packets with descriptors, over a `SOCK_SEQPACKET` pair.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_DESCRIPTORS: usize = 10;
/// A packet with a value starts with its length. The value itself follows if it has at most this many bytes.
const SMALL_VALUE_BYTES: usize = 4000;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// One packet from a trusted process. It is empty when that process has gone, and an error if it does not fit.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<(&[u8], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        retry_on_intr(|| net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    if received.flags.contains(ReturnFlags::TRUNC) {
        return Err(rustix::io::Errno::MSGSIZE.into());
    }
    Ok((buffer.get(..received.bytes).unwrap_or_default(), descriptors))
}

/// Sends a value of any size. A large one goes as a file in memory, which comes before the other descriptors.
pub fn send_value(socket: impl AsFd, value: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let bytes = postcard::to_stdvec(value).map_err(io::Error::other)?;
    if bytes.len() <= SMALL_VALUE_BYTES {
        return send(socket, &[&bytes.len().to_ne_bytes()[..], &bytes].concat(), descriptors);
    }
    let mut file = File::from(memfd_create("value", MemfdFlags::CLOEXEC)?);
    file.write_all(&bytes)?;
    send(socket, &bytes.len().to_ne_bytes(), &[&[file.as_fd()], descriptors].concat())
}

/// The other side of [`send_value`]. The sender is trusted.
pub fn receive_value<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = [0; size_of::<usize>() + SMALL_VALUE_BYTES];
    let (packet, descriptors) = receive(socket, &mut buffer)?;
    let (length, small) = packet.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
    let (mut bytes, mut descriptors) = (small.to_vec(), descriptors.into_iter());
    if usize::from_ne_bytes(*length) > SMALL_VALUE_BYTES {
        bytes.resize(usize::from_ne_bytes(*length), 0);
        File::from(descriptors.next().ok_or(io::ErrorKind::UnexpectedEof)?).read_exact_at(&mut bytes, 0)?;
    }
    Ok((postcard::from_bytes(&bytes).map_err(io::Error::other)?, descriptors.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_any_size_comes_with_its_own_descriptors() {
        let (one, other) = pair().unwrap();
        for length in (SMALL_VALUE_BYTES - 4..SMALL_VALUE_BYTES + 4).chain([0, 1 << 20]) {
            let text = "x".repeat(length);
            send_value(&one, &text, &[one.as_fd()]).unwrap();
            let (received, descriptors) = receive_value::<String>(&other).unwrap();
            assert!(received == text && descriptors.len() == 1, "{length}");
        }
        drop(one);
        assert_eq!(receive_value::<String>(&other).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_packet_that_does_not_fit_is_an_error_and_the_next_is_whole() {
        let (one, other) = pair().unwrap();
        for bytes in [&b"longer"[..], b"fits"].iter() {
            send(&one, bytes, &[]).unwrap();
        }
        assert_eq!(
            receive(&other, &mut [0; 4]).unwrap_err().raw_os_error(),
            Some(rustix::io::Errno::MSGSIZE.raw_os_error())
        );
        assert_eq!(receive(&other, &mut [0; 4]).unwrap().0, b"fits");
    }
}

//! Mount attributes, the Landlock version, the loopback device, the random generator and the guest's file server.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::mount::MountAttrFlags;

use super::checked;

/// Sets attributes on a mount, and on those beneath it if `recursive`. With `id_map`, also maps its owners.
pub fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    attributes: MountAttrFlags,
    id_map: Option<BorrowedFd<'_>>,
    recursive: bool,
) -> io::Result<()> {
    let request = libc::mount_attr {
        attr_set: u64::from(attributes.bits()) | id_map.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: id_map.map_or(0, |namespace| namespace.as_raw_fd().unsigned_abs().into()),
    };
    change_mount(mount, request, recursive)
}

/// Lets the device nodes on one mount be opened.
pub fn allow_devices(mount: BorrowedFd<'_>) -> io::Result<()> {
    let request = libc::mount_attr { attr_set: 0, attr_clr: libc::MOUNT_ATTR_NODEV, propagation: 0, userns_fd: 0 };
    change_mount(mount, request, false)
}

fn change_mount(mount: BorrowedFd<'_>, request: libc::mount_attr, recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of_val(&request));
    // SAFETY: the path and the request outlive the call, and `size` is the request's.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const request, size) })
        .map(drop)
}

pub fn landlock_abi() -> io::Result<u32> {
    const CREATE_RULESET_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the kernel reads no memory and returns a number, not a descriptor.
    let abi =
        checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, CREATE_RULESET_VERSION) })?;
    u32::try_from(abi).map_err(io::Error::other)
}

/// Whether a ruleset can keep signals within its domain.
pub fn landlock_scopes_signals() -> io::Result<bool> {
    // No rights on files or the network, and the one scope.
    let attributes: [u64; 3] = [0, 0, 1 << 1];
    // SAFETY: the kernel reads that many bytes.
    let made =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, &raw const attributes, size_of_val(&attributes), 0) };
    match checked(made) {
        Ok(ruleset) => {
            // SAFETY: the descriptor is new, and nothing else has it.
            unsafe { libc::syscall(libc::SYS_close, ruleset) };
            Ok(true)
        }
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Brings `lo` up in the network namespace that `socket` belongs to.
pub fn raise_loopback(socket: BorrowedFd<'_>) -> io::Result<()> {
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&b"lo".map(|byte| libc::c_char::from_ne_bytes([byte])));
    let mut request = libc::ifreq { ifr_name: name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_slave: [0; 16] } };
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK).try_into().map_err(io::Error::other)?;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) }.into()).map(drop)
}

/// Mixes `seed` into the kernel's pool through `device`, which is /dev/urandom, and has every generator take a new key
/// from the pool at once. Needs root.
pub fn reseed_kernel(device: &impl AsRawFd, seed: &[u8; 32]) -> io::Result<()> {
    const ADD_ENTROPY: libc::Ioctl = 0x4008_5203;
    const RESEED: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct Entropy {
        bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    let entropy = Entropy { bits: 256, length: 32, bytes: *seed };
    // SAFETY: the request reads two integers and `length` bytes after them, which outlive the call.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), ADD_ENTROPY, &raw const entropy) }.into())?;
    // SAFETY: this request takes no argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), RESEED) }.into()).map(drop)
}

/// An `ioctl` on a FUSE filesystem that only reads. Returns the server's result.
pub fn ask_file_server<const BYTES: usize>(file: BorrowedFd<'_>, reply: &mut [u8; BYTES]) -> io::Result<i32> {
    let request = const { libc::_IOR::<[u8; BYTES]>(0xc4, 1) };
    // SAFETY: the request carries the size of `reply`, and FUSE writes no more than that.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request, reply.as_mut_ptr()) };
    checked(result.into()).map(|_| result)
}

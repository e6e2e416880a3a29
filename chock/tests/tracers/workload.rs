//! This program's other role: it runs inside the sandbox, makes raw system calls, and prints how each really ended.

#![expect(unsafe_code, reason = "the tracers must see each system call, also those that no library makes")]

use std::ffi::CString;
use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixListener;

use anyhow::{Result, bail};
use chock_confine::arch::numbers::*;
use nix::libc;

/// An open beneath this missing directory stands in the log before and after each attempt.
pub const MARK: &str = "/mark";

enum Argument {
    Number(i64),
    Bytes(Vec<u8>),
}
use Argument::*;

fn text(text: impl AsRef<[u8]>) -> Argument {
    Bytes([text.as_ref(), b"\0"].concat())
}

fn int(number: impl Into<i64>) -> Argument {
    Number(number.into())
}

const HERE: Argument = Number(AT_FDCWD as i64);

/// Where the architecture lacks an old system call, the one that libc makes in its place.
fn as_offered(number: c_long, registers @ [a, b, c, ..]: [i64; 6]) -> (c_long, [i64; 6]) {
    let here = AT_FDCWD.into();
    let at = [here, a, b, c, 0, 0];
    let stand_ins = [
        (SYS_open, SYS_openat, at),
        (SYS_creat, SYS_openat, [here, a, (O_WRONLY | O_CREAT | O_TRUNC).into(), b, 0, 0]),
        (SYS_mknod, SYS_mknodat, at),
        (SYS_unlink, SYS_unlinkat, at),
        (SYS_rmdir, SYS_unlinkat, [here, a, AT_REMOVEDIR.into(), 0, 0, 0]),
        (SYS_rename, SYS_renameat, [here, a, here, b, 0, 0]),
        (SYS_link, SYS_linkat, [here, a, here, b, 0, 0]),
        (SYS_symlink, SYS_symlinkat, [a, here, b, 0, 0, 0]),
        (SYS_mkdir, SYS_mkdirat, at),
        (SYS_chmod, SYS_fchmodat, at),
        (SYS_stat, SYS_newfstatat, at),
        (SYS_access, SYS_faccessat, at),
        (SYS_readlink, SYS_readlinkat, at),
        (SYS_chown, SYS_fchownat, at),
    ];
    let stand_in = stand_ins.into_iter().find(|(old, ..)| number < 0 && number == *old);
    stand_in.map_or((number, registers), |(_, new, registers)| (new, registers))
}

fn raw(number: c_long, arguments: &[Argument]) -> Result<i64, i32> {
    let mut registers = [0; 6];
    for (register, argument) in registers.iter_mut().zip(arguments) {
        *register = match argument {
            Number(number) => *number,
            Bytes(bytes) => bytes.as_ptr() as i64,
        };
    }
    let (number, [a, b, c, d, e, f]) = as_offered(number, registers);
    // SAFETY: each pointer is to a buffer that is large enough for its system call, and that nothing else reads.
    let result = unsafe { libc::syscall(number, a, b, c, d, e, f) };
    if result < 0 { Err(nix::errno::Errno::last_raw()) } else { Ok(result) }
}

/// Makes one system call between marks, and prints its label and its errno.
fn attempt(label: &str, number: c_long, arguments: &[Argument]) {
    _ = File::open(format!("{MARK}/before"));
    let result = raw(number, arguments);
    _ = File::open(format!("{MARK}/after"));
    let number = as_offered(number, [0; 6]).0 & 0xffff_ffff;
    println!("{label}\t{number}\t{}", result.err().unwrap_or(0));
    if let Some(descriptor) = result.ok()
        && [SYS_open, SYS_openat].contains(&number)
    {
        _ = raw(SYS_close, &[Number(descriptor)]);
    }
}

fn socket(family: c_int, kind: c_int) -> Argument {
    Number(raw(SYS_socket, &[int(family), int(kind)]).unwrap_or(-1))
}

fn inet(ip: [u8; 4], port: u16) -> Vec<u8> {
    [&[2, 0][..], &port.to_be_bytes(), &ip, &[0; 8]].concat()
}

fn open(path: &str) -> Result<Argument> {
    Ok(int(File::options().read(true).write(true).create(true).truncate(false).open(path)?.into_raw_fd()))
}

pub fn run(words: &[&str]) -> Result<()> {
    match words {
        ["everything"] => each_system_call().and_then(|()| outcomes()).and_then(|()| odd_paths()),
        ["open", count, padding] => {
            let name = "./".repeat(padding.parse()?) + "counted";
            (0..count.parse::<u32>()?).for_each(|_| drop(File::open(&name)));
            Ok(())
        }
        ["reach", destination] => {
            // The broker's refusal is a reset.
            _ = std::net::TcpStream::connect(destination)
                .and_then(|mut stream| std::io::Read::read(&mut stream, &mut [0]));
            Ok(())
        }
        ["mount"] => raw(SYS_mount, &[]).map_or(Ok(()), |_| bail!("it was allowed")),
        _ => bail!("unknown workload {words:?}"),
    }
}

/// One attempt for each system call in the coverage table, labelled with its name.
fn each_system_call() -> Result<()> {
    let file = |name: &str| fs::write(name, "").map(|()| text(name));
    let (stream, datagram) = (TcpListener::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
    let to_stream = Bytes(inet([127, 0, 0, 1], stream.local_addr()?.port()));
    let to_datagram = inet([127, 0, 0, 1], datagram.local_addr()?.port());
    let message = || Bytes([to_datagram.as_ptr() as u64, 16, 0, 0, 0, 0, 0, 0].map(u64::to_ne_bytes).concat());
    let (udp, buffer) = (|| socket(AF_INET, SOCK_DGRAM), || Bytes(vec![0; 512]));
    fs::create_dir("a-rmdir")?;
    std::os::unix::fs::symlink("x", "a-readlink")?;
    let calls = [
        ("open", SYS_open, vec![file("a")?]),
        ("creat", SYS_creat, vec![text("a"), int(0o600)]),
        ("openat", SYS_openat, vec![HERE, text("a")]),
        ("openat2", SYS_openat2, vec![HERE, text("a"), Bytes(vec![0; 24]), int(24)]),
        ("execve", SYS_execve, vec![text("a-missing")]),
        ("execveat", SYS_execveat, vec![HERE, text("a-missing")]),
        ("mknod", SYS_mknod, vec![text("a-mknod"), int(S_IFIFO)]),
        ("mknodat", SYS_mknodat, vec![HERE, text("a-mknodat"), int(S_IFIFO)]),
        ("unlink", SYS_unlink, vec![file("a-unlink")?]),
        ("unlinkat", SYS_unlinkat, vec![HERE, file("a-unlinkat")?]),
        ("rename", SYS_rename, vec![file("a-rename")?, text("a-1")]),
        ("renameat", SYS_renameat, vec![HERE, text("a-1"), HERE, text("a-2")]),
        ("renameat2", SYS_renameat2, vec![HERE, text("a-2"), HERE, text("a-3")]),
        ("link", SYS_link, vec![text("a"), text("a-link")]),
        ("linkat", SYS_linkat, vec![HERE, text("a"), HERE, text("a-linkat")]),
        ("symlink", SYS_symlink, vec![text("a"), text("a-symlink")]),
        ("symlinkat", SYS_symlinkat, vec![text("a"), HERE, text("a-symlinkat")]),
        ("mkdir", SYS_mkdir, vec![text("a-mkdir"), int(0o700)]),
        ("mkdirat", SYS_mkdirat, vec![HERE, text("a-mkdirat"), int(0o700)]),
        ("rmdir", SYS_rmdir, vec![text("a-rmdir")]),
        ("truncate", SYS_truncate, vec![text("a")]),
        ("ftruncate", SYS_ftruncate, vec![open("a")?]),
        ("chmod", SYS_chmod, vec![text("a"), int(0o640)]),
        ("fchmod", SYS_fchmod, vec![open("a")?, int(0o640)]),
        ("fchmodat", SYS_fchmodat, vec![HERE, text("a"), int(0o640)]),
        ("fchmodat2", SYS_fchmodat2, vec![HERE, text("a"), int(0o640)]),
        ("connect", SYS_connect, vec![socket(AF_INET, SOCK_STREAM), to_stream, int(16)]),
        ("bind", SYS_bind, vec![udp(), Bytes(inet([127, 0, 0, 1], 0)), int(16)]),
        ("sendto", SYS_sendto, vec![udp(), buffer(), int(1), int(0), Bytes(to_datagram.clone()), int(16)]),
        ("sendmsg", SYS_sendmsg, vec![udp(), message()]),
        ("sendmmsg", SYS_sendmmsg, vec![udp(), message(), int(1)]),
        ("stat", SYS_stat, vec![text("a"), buffer()]),
        ("access", SYS_access, vec![text("a")]),
        ("readlink", SYS_readlink, vec![text("a-readlink"), buffer(), int(512)]),
        ("chdir", SYS_chdir, vec![text(".")]),
        ("chown", SYS_chown, vec![text("a"), int(-1), int(-1)]),
        ("utimensat", SYS_utimensat, vec![HERE, text("a")]),
        ("setxattr", SYS_setxattr, vec![text("a"), text("user.a"), buffer(), int(1)]),
        ("read", SYS_read, vec![open("a")?, buffer(), int(1)]),
        ("write", SYS_write, vec![open("a")?, buffer(), int(1)]),
        ("fallocate", SYS_fallocate, vec![open("a")?, int(0), int(0), int(1)]),
        ("dup", SYS_dup, vec![open("a")?]),
        ("memfd_create", SYS_memfd_create, vec![text("a")]),
        ("listen", SYS_listen, vec![socket(AF_INET, SOCK_STREAM)]),
        ("accept", SYS_accept, vec![int(stream.into_raw_fd())]),
    ];
    for (name, number, arguments) in calls.iter() {
        attempt(name, *number, arguments);
    }
    Ok(())
}

/// Every operation on every kind of path, each in a fresh copy of a small tree. The label is `OPERATION PATH`.
fn outcomes() -> Result<()> {
    #[rustfmt::skip]
    const PATHS: &[&str] = &[
        "file", "directory", "empty", "none", "none/deep", "file/deep", "link", "dangling", "loop", "closed", "sealed/new",
        "directory/../file", "/usr/bin/env", "/usr/bin/none", "/usr", "/dev/null", "/proc/self/comm", "/proc/none",
    ];
    type Arguments = fn(Argument) -> Vec<Argument>;
    let operations: [(&str, c_long, Arguments); 15] = [
        ("read", SYS_open, |path| vec![path]),
        ("write", SYS_open, |path| vec![path, int(O_WRONLY)]),
        ("replace", SYS_open, |path| vec![path, int(O_WRONLY | O_CREAT | O_TRUNC), int(0o600)]),
        ("exclusive", SYS_open, |path| vec![path, int(O_RDWR | O_CREAT | O_EXCL), int(0o600)]),
        ("list", SYS_open, |path| vec![path, int(O_DIRECTORY)]),
        ("nofollow", SYS_open, |path| vec![path, int(O_NOFOLLOW)]),
        ("handle", SYS_open, |path| vec![path, int(O_PATH)]),
        ("mkdir", SYS_mkdir, |path| vec![path, int(0o700)]),
        ("rmdir", SYS_rmdir, |path| vec![path]),
        ("unlink", SYS_unlink, |path| vec![path]),
        ("rename", SYS_rename, |path| vec![path, text("moved")]),
        ("link", SYS_link, |path| vec![text("file"), path]),
        ("symlink", SYS_symlink, |path| vec![text("file"), path]),
        ("truncate", SYS_truncate, |path| vec![path]),
        ("chmod", SYS_chmod, |path| vec![path, int(0o700)]),
    ];
    let project = std::env::current_dir()?;
    let enter_tree = |name: &str| {
        fs::create_dir_all(format!("/tmp/{name}/directory/inner"))?;
        std::env::set_current_dir(format!("/tmp/{name}"))?;
        fs::write("file", "text")?;
        let made = [raw(SYS_mkdir, &[text("empty"), int(0o700)]), raw(SYS_mkdir, &[text("sealed"), int(0o500)])];
        anyhow::ensure!(made.iter().all(Result::is_ok) && raw(SYS_mknod, &[text("closed")]).is_ok());
        let links = [("file", "link"), ("nowhere", "dangling"), ("loop", "loop")];
        Ok(links.into_iter().try_for_each(|(text, name)| std::os::unix::fs::symlink(text, name))?)
    };
    for (operation, number, arguments) in operations {
        enter_tree(operation)?;
        for path in PATHS.iter() {
            attempt(&format!("{operation} {path}"), number, &arguments(text(path)));
        }
    }

    enter_tree("exec")?;
    for (name, content) in [("junk", "junk"), ("orphan", "#!/none\n")] {
        fs::write(name, content)?;
        _ = raw(SYS_chmod, &[text(name), int(0o700)]);
    }
    for path in ["file", "directory", "none", "loop", "junk", "orphan"] {
        attempt(&format!("exec {path}"), SYS_execve, &[text(path)]);
    }

    let (listener, _unix) = (TcpListener::bind("127.0.0.1:0")?, UnixListener::bind("socket")?);
    let (listening, closed) = (listener.local_addr()?.port(), 9);
    for (label, number, kind, address) in [
        ("connect listening", SYS_connect, SOCK_STREAM, inet([127, 0, 0, 1], listening)),
        ("connect closed", SYS_connect, SOCK_STREAM, inet([127, 0, 0, 1], closed)),
        ("connect datagram", SYS_connect, SOCK_DGRAM, inet([127, 0, 0, 1], closed)),
        ("bind taken", SYS_bind, SOCK_STREAM, inet([127, 0, 0, 1], listening)),
        ("connect socket", SYS_connect, SOCK_STREAM, b"\x01\0socket\0".into()),
        ("connect none", SYS_connect, SOCK_STREAM, b"\x01\0none\0".into()),
        ("connect file", SYS_connect, SOCK_STREAM, b"\x01\0file\0".into()),
        ("bind file", SYS_bind, SOCK_STREAM, b"\x01\0file\0".into()),
        ("bind /usr/none", SYS_bind, SOCK_STREAM, b"\x01\0/usr/none\0".into()),
    ] {
        let (family, length) = (address[0].into(), int(u8::try_from(address.len())?));
        attempt(label, number, &[socket(family, kind), Bytes(address), length]);
    }
    Ok(std::env::set_current_dir(project)?)
}

pub const DEEP_STEPS: usize = 30;

fn odd_paths() -> Result<()> {
    fs::create_dir("/tmp/odd")?;
    let directory = File::open("/tmp/odd")?.into_raw_fd();
    attempt("relative", SYS_openat, &[int(directory), text("./../odd//none")]);
    attempt("bytes", SYS_openat, &[int(directory), text(b"a\nb\x1b[2J\xff\\")]);
    attempt("long", SYS_openat, &[int(directory), text("n/".repeat(2000))]);
    // The kernel ignores the upper half of the number.
    attempt("wide", 1 << 32 | SYS_openat, &[HERE, text("wide")]);
    attempt("fault", SYS_open, &[int(8)]);
    attempt("empty", SYS_open, &[text("")]);

    let gone = File::create("/tmp/odd/gone")?.into_raw_fd();
    fs::remove_file("/tmp/odd/gone")?;
    attempt("deleted", SYS_ftruncate, &[int(gone)]);
    attempt("reopened", SYS_open, &[text(format!("/dev/fd/{gone}"))]);

    std::env::set_current_dir("/tmp/odd")?;
    for _ in 0..DEEP_STEPS {
        let name = CString::new("d".repeat(255))?;
        rustix::fs::mkdir(&name, rustix::fs::Mode::RWXU)?;
        rustix::process::chdir(&name)?;
    }
    attempt("deep", SYS_open, &[text("end"), int(O_CREAT | O_WRONLY), int(0o600)]);
    Ok(())
}

//! The file server, used as an honest guest uses it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use chock_vmm::{Share, Shares};
use chock_vmm_fake::{BUFFERS, Descriptor, FileClient, MAX_CACHED, NEXT, ROOT, WRITE};
use fuse_backend_rs::abi::fuse_abi::{InHeader, Opcode, ReadIn, SetattrIn, SetattrValid};
use rustix::io::Errno;
use tempfile::TempDir;
use vm_memory::ByteValued;

pub const TOKEN: &str = "the canary's token";

/// Share 0 is read-only, 1 and 2 are writable, and 3 is a single writable file. Canaries lie around them.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        for directory in ["outside", "root/0/directory", "root/1/directory", "root/2", "root/4"] {
            fs::create_dir_all(host.path(directory)).unwrap();
        }
        for file in ["root/0/file", "root/0/directory/file", "root/1/file", "root/1/directory/file", "root/3"] {
            fs::write(host.path(file), file).unwrap();
        }
        for canary in ["outside/file", "root/4/file", "root/file"] {
            fs::write(host.path(canary), TOKEN).unwrap();
        }
        host
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn shares(&self) -> Shares {
        let (fixed, live) = (Share::LONG_CACHE, Share::SHORT_CACHE);
        let list = [(false, fixed), (true, live), (true, live), (true, live)];
        let list = list.map(|(writable, cache)| Share { writable, cache, by_name: false }).into();
        let root_path = self.path("root");
        Shares {
            root: File::open(&root_path).unwrap().into(),
            root_path,
            list,
            withheld: Vec::new(),
            filter: None,
            uid: 1234,
            gid: 5678,
            image: None,
            copied: Vec::new(),
        }
    }

    pub fn client(&self) -> FileClient {
        FileClient::new(self.shares())
    }

    /// All that a guest must never change: names, modes, change times and contents.
    pub fn protected(&self) -> Vec<String> {
        fn describe(path: &Path, found: &mut Vec<String>) {
            if !["root/1", "root/2", "root/3"].iter().any(|writable| path.ends_with(writable)) {
                let it = fs::symlink_metadata(path).unwrap();
                found.push(format!("{path:?} {} {}.{} {:?}", it.mode(), it.ctime(), it.ctime_nsec(), fs::read(path)));
                fs::read_dir(path).into_iter().flatten().for_each(|entry| describe(&entry.unwrap().path(), found));
            }
        }
        let mut found = Vec::new();
        describe(self.0.path(), &mut found);
        found
    }

    /// How many descriptors this process holds on the shares, their root included.
    pub fn descriptors(&self) -> usize {
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|target| target.starts_with(&self.0)).count()
    }
}

pub fn names(client: &mut FileClient, node: u64) -> Vec<String> {
    let listed = client.list(node).unwrap().into_iter().map(|listed| String::from_utf8(listed.name).unwrap());
    let mut names: Vec<_> = listed.filter(|name| name != "." && name != "..").collect();
    names.sort();
    names
}

#[test]
fn files_have_the_given_owner_their_shares_cache_time_and_the_hosts_low_inode_bits() {
    let host = Host::new();
    let mut client = host.client();
    assert_eq!(names(&mut client, ROOT), ["0", "1", "2", "3"]);
    for (share, seconds) in [("0", 300), ("1", 1)] {
        let node = client.walk(share).unwrap();
        let (found, missing) = (client.entry(node, "file").unwrap(), client.entry(node, "missing").unwrap());
        assert_eq!((found.attr.uid, found.attr.gid, found.attr_valid), (1234, 5678, seconds));
        assert_eq!((found.entry_valid, missing.entry_valid, missing.nodeid), (seconds, seconds, 0));
        let inode = fs::metadata(host.path("root").join(share).join("file")).unwrap().ino();
        assert_eq!((found.attr.ino ^ inode) & 0xffff_ffff, 0);
        assert_eq!(client.read(found.nodeid).unwrap(), format!("root/{share}/file").as_bytes());
    }
}

#[test]
fn a_share_can_be_one_file() {
    let host = Host::new();
    let mut client = host.client();
    let file = client.walk("3").unwrap();
    client.truncate(file, 4).unwrap();
    client.write(file, 4, b"ed").unwrap();
    assert_eq!(fs::read(host.path("root/3")).unwrap(), b"rooted");
    assert_eq!(client.lookup(file, "below"), Err(Errno::NOTDIR));
}

#[test]
fn ten_thousand_shares_need_few_descriptors() {
    let host = Host::new();
    (5..10_000).for_each(|index| fs::hard_link(host.path("root/3"), host.path(&format!("root/{index}"))).unwrap());
    let list = vec![Share { writable: false, cache: Share::LONG_CACHE, by_name: false }; 10_000];
    let mut client = FileClient::new(Shares { list, ..host.shares() });
    let nodes: BTreeSet<_> = client.list(ROOT).unwrap().iter().map(|listed| listed.entry.nodeid).collect();
    assert_eq!((nodes.len(), host.descriptors()), (10_000, 1));
    for node in nodes.into_iter().rev().take(3 * MAX_CACHED) {
        assert_eq!(client.read(node).unwrap(), b"root/3");
    }
    assert_eq!(host.descriptors(), 1 + MAX_CACHED);
}

#[test]
fn a_long_listing_has_each_name_once_and_counts_one_lookup_for_each() {
    let host = Host::new();
    let expected: Vec<_> = (100..700).map(|index| format!("{index}{}", "x".repeat(index % 250))).collect();
    for name in expected.iter() {
        fs::write(host.path("root/2").join(name), "").unwrap();
    }
    let mut client = host.client();
    let share = client.walk("2").unwrap();
    for node in client.list(share).unwrap().iter().map(|listed| listed.entry.nodeid).filter(|&node| node != 0) {
        client.attributes(node).unwrap();
        client.forget(node, 1);
        assert_eq!(client.attributes(node).err(), Some(Errno::STALE));
    }
    assert_eq!(names(&mut client, share), expected);
}

#[test]
fn nodes_follow_their_files_through_renames() {
    let host = Host::new();
    let mut client = host.client();
    let [share, top, inner] = ["1", "1/file", "1/directory/file"].map(|path| client.walk(path).unwrap());
    let made = client.mkdir(share, "made", 0o755).unwrap();
    client.rename((share, "directory"), (made, "moved"), 0).unwrap();
    let moved = client.lookup(made, "moved").unwrap();
    assert_eq!(client.rename((share, "file"), (moved, "file"), libc::RENAME_NOREPLACE), Err(Errno::EXIST));
    client.rename((share, "file"), (moved, "file"), libc::RENAME_EXCHANGE).unwrap();
    assert_eq!(client.read(top).unwrap(), b"root/1/file");
    assert_eq!(client.read(inner).unwrap(), b"root/1/directory/file");
    assert_eq!(fs::read(host.path("root/1/made/moved/file")).unwrap(), b"root/1/file");
}

#[test]
fn hard_links_are_one_node_that_outlives_any_of_its_names() {
    let host = Host::new();
    let mut client = host.client();
    let [share, file] = ["1", "1/file"].map(|path| client.walk(path).unwrap());
    assert_eq!(client.link(file, share, "second"), Ok(file));
    client.rename((share, "file"), (share, "second"), 0).unwrap();
    client.unlink(share, "second").unwrap();
    assert_eq!(client.link(file, share, "third"), Ok(file));
    assert_eq!(client.attributes(file).unwrap().nlink, 2);
}

#[test]
fn a_file_without_a_name_works_until_the_guest_forgets_it() {
    let host = Host::new();
    let mut client = host.client();
    let [share, replaced] = ["1", "1/file"].map(|path| client.walk(path).unwrap());
    let unlinked = client.create(share, "new", 0o400).unwrap();
    client.rename((share, "new"), (share, "file"), 0).unwrap();
    client.unlink(share, "file").unwrap();
    for node in [replaced, unlinked] {
        client.write(node, 0, b"nameless").unwrap();
        client.truncate(node, 4).unwrap();
        let attributes = client.chmod(node, 0o600).unwrap();
        assert_eq!((attributes.nlink, attributes.mode), (0, 0o100_600));
        assert_eq!(client.read(node).unwrap(), b"name");
        client.forget(node, 1);
    }
    assert_eq!(host.descriptors(), 1);
}

#[test]
fn an_idle_writer_is_closed_so_that_the_host_can_execute_the_file() {
    let host = Host::new();
    let mut client = host.client();
    let share = client.walk("2").unwrap();
    let program = client.create(share, "program", 0o555).unwrap();
    chock_testkit::eventually("the file is closed", || client.guest.run().is_ok() && host.descriptors() == 1).unwrap();
    client.write(program, 0, b"more").unwrap();
    assert_eq!(fs::metadata(host.path("root/2/program")).unwrap().permissions().mode(), 0o100_555);
}

#[test]
fn a_file_that_the_host_made_meanwhile_is_not_overwritten_by_a_create() {
    let host = Host::new();
    let mut client = host.client();
    let share = client.walk("1").unwrap();
    assert_eq!(client.create(share, "file", 0o644), Err(Errno::STALE));
    assert_eq!(fs::read(host.path("root/1/file")).unwrap(), b"root/1/file");
}

#[test]
fn a_file_that_the_host_made_anew_is_a_new_node_even_with_the_old_inode_number() {
    let host = Host::new();
    let mut client = host.client();
    let (path, old) = (host.path("root/0/file"), client.walk("0/file").unwrap());
    // Birth times move with the kernel's tick.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::write(&path, "changed in place").unwrap();
    assert_eq!(client.walk("0/file"), Ok(old));
    fs::remove_file(&path).unwrap();
    fs::write(&path, "made once again.").unwrap();
    assert_ne!(client.walk("0/file"), Ok(old));
}

#[test]
fn beneath_an_overlay_a_node_follows_its_name() {
    let host = Host::new();
    let list = vec![Share { writable: false, cache: Share::SHORT_CACHE, by_name: true }];
    let mut client = FileClient::new(Shares { list, ..host.shares() });
    let names = ["0/file", "0/directory", "0/directory/file"];
    let nodes @ [file, _, inner] = names.map(|path| client.walk(path).unwrap());
    assert_eq!(client.read(file).unwrap(), b"root/0/file");

    fs::rename(host.path("root/0/file"), host.path("root/0/backup")).unwrap();
    fs::rename(host.path("root/1/file"), host.path("root/0/file")).unwrap();
    fs::write(host.path("root/0/file"), "saved").unwrap();
    fs::remove_dir_all(host.path("root/0/directory")).unwrap();
    assert_eq!(client.read(inner), Err(Errno::STALE));
    fs::rename(host.path("root/1/directory"), host.path("root/0/directory")).unwrap();
    fs::write(host.path("root/0/directory/file"), "checked out").unwrap();
    assert_eq!((client.attributes(file).unwrap().size, client.read(file).unwrap()), (5, b"saved".into()));
    assert_eq!(names.map(|path| client.walk(path).unwrap()), nodes);
    assert_eq!(client.read(inner).unwrap(), b"checked out");
    assert_ne!(client.walk("0/backup"), Ok(file));

    // The guest would keep its cached pages for a file with the old size and time.
    let modified = fs::metadata(host.path("root/0/file")).unwrap().modified().unwrap();
    fs::write(host.path("root/0/twin"), "SAVED").unwrap();
    File::open(host.path("root/0/twin")).unwrap().set_modified(modified).unwrap();
    fs::rename(host.path("root/0/twin"), host.path("root/0/file")).unwrap();
    assert_ne!(client.walk("0/file"), Ok(file));

    fs::remove_file(host.path("root/0/file")).unwrap();
    symlink(host.path("outside/file"), host.path("root/0/file")).unwrap();
    assert_eq!(client.read(file), Err(Errno::STALE));
}

#[test]
fn times_change_on_a_link_and_not_on_its_target() {
    let host = Host::new();
    symlink("file", host.path("root/1/link")).unwrap();
    let mut client = host.client();
    let link = client.walk("1/link").unwrap();
    let times = SetattrIn { mtime: 1000, mtimensec: 5, ..SetattrIn::default() };
    let changed = client.set_attributes(link, SetattrValid::MTIME, times).unwrap();
    assert_eq!((changed.mtime, changed.mtimensec, client.read_link(link).unwrap()), (1000, 5, b"file".into()));
    assert_ne!(fs::metadata(host.path("root/1/file")).unwrap().mtime(), 1000);
}

#[test]
fn a_tree_can_be_deeper_than_a_path_can_be_long() {
    let host = Host::new();
    let mut client = host.client();
    let share = client.walk("2").unwrap();
    let bottom = (0..40).fold(share, |parent, _| client.mkdir(parent, &"d".repeat(255), 0o755).unwrap());
    client.create(bottom, "file", 0o644).unwrap();
    assert_eq!(names(&mut client, bottom), ["file"]);
}

#[test]
fn a_read_marks_the_guests_page_dirty() {
    let host = Host::new();
    let mut client = host.client();
    let header =
        InHeader { len: 80, opcode: Opcode::Read as u32, nodeid: client.walk("3").unwrap(), ..Default::default() };
    let (guest, request, page) = (&mut client.guest, 8 * BUFFERS, 9 * BUFFERS);
    guest.poke(request, &[header.as_slice(), ReadIn { size: 6, ..ReadIn::default() }.as_slice()].concat());
    let chain = [(request, 80, NEXT, 1), (request + 80, 16, NEXT | WRITE, 2), (page, 6, WRITE, 0)];
    guest.offer_raw(1, 0, &chain.map(|(address, len, flags, next)| Descriptor { address, len, flags, next }));
    assert!(!guest.is_dirty(page));
    guest.run().unwrap();
    assert!(guest.is_dirty(page) && guest.peek(page, 6) == b"root/3");
}

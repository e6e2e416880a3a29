//! What the file server tells a guest of the host's changes, and how long it lets the guest keep what it knows.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use chock_vmm::{Share, Shares};
use chock_vmm_fake::{FileClient, MAX_WATCHES, ROOT};
use fuse_backend_rs::abi::fuse_abi::{IoctlIn, Opcode};
use rustix::io::Errno;
use vm_memory::ByteValued;

use crate::files::Host;

const LONG: u64 = Share::LONG_CACHE.as_secs();
const SHORT: u64 = Share::SHORT_CACHE.as_secs();
const KNOWN: [&str; 3] = ["0/file", "0/link", "0/directory/file"];

fn client(host: &Host) -> FileClient {
    let mut list = host.shares().list;
    list[0] = Share { writable: false, cache: Share::SHORT_CACHE, by_name: true };
    FileClient::new(Shares { list, ..host.shares() })
}

/// A guest that has asked once, and then looked at [`KNOWN`].
fn listener(host: &Host) -> FileClient {
    symlink("file", host.path("root/0/link")).unwrap();
    let mut client = client(host);
    client.news();
    for path in KNOWN.iter() {
        _ = client.walk(path).unwrap()
    }
    // A directory's time moves with the kernel's tick.
    std::thread::sleep(std::time::Duration::from_millis(20));
    client
}

fn on_the_host(host: &Host, script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).current_dir(host.path("root/0")).status().unwrap().success());
}

/// Of the name and of the attributes, in seconds.
fn lifetimes(client: &mut FileClient, directory: &str, name: &str) -> (u64, u64) {
    let directory = client.walk(directory).unwrap();
    client.entry(directory, name).map(|entry| (entry.entry_valid, entry.attr_valid)).unwrap()
}

#[test]
fn only_what_is_watched_lives_long() {
    let host = Host::new();
    fs::hard_link(host.path("outside/file"), host.path("root/0/twin")).unwrap();
    let mut client = client(&host);
    assert_eq!(lifetimes(&mut client, "0", "file"), (SHORT, SHORT), "a guest that never asks would never hear");
    client.news();
    assert_eq!(lifetimes(&mut client, "0", "file"), (LONG, LONG));
    assert_eq!(lifetimes(&mut client, "0", "twin"), (LONG, SHORT));
    assert_eq!(lifetimes(&mut client, "0", "missing").0, 0);
    assert_eq!(lifetimes(&mut client, "0", "directory"), (LONG, SHORT));
    assert_eq!(lifetimes(&mut client, "0/directory", "file"), (LONG, LONG));
    assert_eq!(lifetimes(&mut client, "0", "directory"), (LONG, LONG));
    assert_eq!(lifetimes(&mut client, "1", "file"), (SHORT, SHORT));
}

#[test]
fn each_kind_of_change_is_told_and_nothing_else() {
    for (script, told) in [
        ("cat file >/dev/null; echo more >>../1/file", ""),
        ("echo more >>file", "0/file"),
        ("chmod 600 directory/file", "0/directory/file"),
        ("touch -d 2001-01-01 directory", "0/directory"),
        ("touch new", "0"),
        ("rm file", "0 0/file"),
        ("cp -p file new; mv new file", "0 0/file"),
        ("ln -sf directory link", "0 0/link"),
        ("mv link directory", "0 0/directory 0/link"),
        ("mv directory moved", "0 0/directory 0/directory/file"),
        ("mv directory moved; cp -a moved directory", "0 0/directory 0/directory/file"),
    ] {
        let host = Host::new();
        let mut client = listener(&host);
        on_the_host(&host, script);
        let mut paths = client.news().0;
        paths.sort();
        assert_eq!(paths.join(" "), told, "{script}");
    }
}

#[test]
fn a_change_is_told_even_if_a_lookup_has_passed_it() {
    let host = Host::new();
    let mut client = listener(&host);
    on_the_host(&host, "echo more >>file; mv link moved");
    let share = client.walk("0").unwrap();
    client.list(share).unwrap();
    assert_eq!(client.news().0, ["0", "0/file", "0/link"]);
    assert_eq!(client.news().0, [""; 0]);
}

#[test]
fn a_change_that_has_no_event_is_told_in_the_end() {
    let host = Host::new();
    let mut client = listener(&host);
    on_the_host(&host, "ln file ../../outside/twin; echo more >>../../outside/twin");
    let mut questions = std::iter::repeat_with(|| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        client.news().0
    })
    .take(300);
    assert_eq!(questions.find(|paths| !paths.is_empty()), Some(vec!["0/file".into()]));
}

#[test]
fn the_watch_moves_to_a_directory_that_takes_the_name() {
    let host = Host::new();
    let mut client = listener(&host);
    on_the_host(&host, "mv directory ../1/old; cp -r ../1/old directory");
    client.news().0.iter().for_each(|path| _ = client.walk(path).unwrap());
    client.news();
    on_the_host(&host, "echo more >>directory/file");
    assert_eq!(client.news().0, ["0/directory/file"]);
}

#[test]
fn names_stand_until_the_host_changes_one() {
    let host = Host::new();
    let mut client = listener(&host);
    // What was answered before the first question must run out.
    std::thread::sleep(2 * Share::SHORT_CACHE);
    assert_eq!([client.news().1, client.news().1], [true, false]);
    // An edit changes no name.
    on_the_host(&host, "echo more >>directory/file");
    assert_eq!(client.news(), (vec!["0/directory/file".into()], false));
    assert!(client.walk("0/directory/new").is_err());
    on_the_host(&host, "touch directory/new");
    assert_eq!([client.news().1, client.news().1], [true, false]);
}

#[test]
fn names_stand_through_a_sweep() {
    let host = Host::new();
    let mut client = listener(&host);
    std::thread::sleep(2 * Share::SHORT_CACHE);
    client.news();
    // Only a sweep finds this change.
    on_the_host(&host, "ln file ../../outside/twin; echo more >>../../outside/twin");
    let mut questions = std::iter::repeat_with(|| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        client.news()
    })
    .take(300);
    assert_eq!(questions.find(|(paths, names)| !paths.is_empty() || *names), Some((vec!["0/file".into()], false)));
}

#[test]
fn the_first_question_finds_what_changed_unwatched() {
    let host = Host::new();
    let mut client = client(&host);
    for path in ["0/file", "0/directory/file"].iter() {
        _ = client.walk(path).unwrap()
    }
    on_the_host(&host, "echo more >>directory/file");
    assert_eq!(client.news(), (vec!["0/directory/file".into()], true));
}

#[test]
fn nothing_is_lost_in_a_flood_of_changes() {
    let host = Host::new();
    let names: Vec<_> = (0..400).map(|number| format!("0/{number:0100}")).collect();
    for name in names.iter() {
        fs::write(host.path("root").join(name), "").unwrap();
    }
    let mut client = listener(&host);
    for name in names.iter() {
        _ = client.walk(name).unwrap()
    }
    // More than the kernel queues, so the event of the last change is dropped.
    for name in names.iter().cycle().take(40_000) {
        fs::set_permissions(host.path("root").join(name), Permissions::from_mode(0o600)).unwrap();
    }
    on_the_host(&host, "echo more >>directory/file");
    assert_eq!(client.news().0, [&["0/directory/file".into()], &names[..]].concat());
}

#[test]
fn beyond_the_ceiling_of_watches_nothing_lives_long() {
    let host = Host::new();
    let mut client = listener(&host);
    let mut watched = 0;
    for number in 0..MAX_WATCHES {
        fs::create_dir(host.path(&format!("root/0/{number}"))).unwrap();
        match lifetimes(&mut client, &format!("0/{number}"), "missing").0 {
            0 => watched += 1,
            lifetime => assert_eq!(lifetime, SHORT),
        }
    }
    assert!((1..=MAX_WATCHES - 2).contains(&watched), "{watched}");
}

#[test]
fn only_the_root_gives_news() {
    let host = Host::new();
    let mut client = client(&host);
    let share = client.lookup(ROOT, "0").unwrap();
    assert_eq!(client.request(Opcode::Ioctl as u32, share, IoctlIn::default().as_slice(), &[]), Err(Errno::NOTTY));
}

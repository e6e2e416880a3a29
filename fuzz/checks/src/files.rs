//! A guest's file requests. None reads outside the shares, or changes anything outside the writable one.

use std::fs::File;

use chock_vmm::{Share, Shares};
use chock_vmm_fake::FileClient;

use crate::input::Input;
use crate::tree::{TOKEN, Tree};

const FALLOCATE: u32 = 43;
const NAMES: &[&str] =
    &["file", "directory", "link", "new", "canary", "", ".", "..", "../canary", "../0", "0", "1", "2"];

pub fn shares(tree: &Tree, writable: &[bool]) -> Shares {
    let share = |&writable: &bool| Share { writable, cache: Share::SHORT_CACHE, by_name: !writable };
    let list = writable.iter().map(share).collect();
    let root_path = tree.path("shares");
    Shares {
        root: File::open(&root_path).unwrap().into(),
        root_path,
        list,
        withheld: Vec::new(),
        filter: None,
        uid: 1,
        gid: 1,
        image: None,
        copied: Vec::new(),
    }
}

pub fn file_requests(data: &[u8]) {
    let tree = Tree::with(&["canary", "shares/canary", "shares/0/file", "shares/1/directory/file", "shares/2/canary"]);
    std::os::unix::fs::symlink("../2", tree.path("shares/1/link")).unwrap();
    let before = tree.describe_except(&["shares/1"]);
    let (mut input, mut client) = (Input(data), FileClient::new(shares(&tree, &[false, true])));
    client.news();
    for path in ["0/file", "1/directory/file", "1/link"] {
        client.walk(path).unwrap();
    }
    while !input.is_used_up() {
        let (opcode, node) = (u32::from(input.byte() % 64), u64::from(input.byte() % 16));
        // A large allocation would be honoured, and fill the disk.
        let mask = if opcode == FALLOCATE { [0xffff, 0] } else { [u32::MAX; 2] };
        let word = |index: u8| (input.word() & mask[usize::from(index % 2)]).to_le_bytes();
        let body: Vec<u8> = (0..data_words(opcode)).flat_map(word).collect();
        let body = &body[..body.len().saturating_sub(input.pick(&[0, 0, 0, 1, 4]))];
        let names: Vec<_> = (0..input.byte() % 3).map(|_| input.pick(NAMES)).collect();
        let reply = client.request(opcode, node, body, &names).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&reply).contains(TOKEN));
    }
    assert!((1..16).all(|node| client.read(node) != Ok(TOKEN.into())));
    assert_eq!(tree.describe_except(&["shares/1"]), before);
}

/// How many 32-bit words a request has before its names, so that most requests get past their parser.
fn data_words(opcode: u32) -> u8 {
    match opcode {
        // Lookup, symlink, unlink and rmdir.
        1 | 6 | 10 | 11 => 0,
        // Forget, mkdir, rename and link.
        2 | 9 | 12 | 13 => 2,
        // Mknod, create and rename2.
        8 | 35 | 45 => 4,
        // Setattr.
        4 => 22,
        _ => 10,
    }
}

//! virtio-fs: all the shares, under one tag.
//!
//! The server remembers a file by its name within its share and by its inode. It resolves the name afresh with
//! `openat2`, following no link, and checks that it found the same inode. It enforces read-only itself, whatever the
//! guest mounts.
//!
//! Opening and closing a file cost no round trip to the monitor, which keeps a small cache of descriptors instead of
//! one for each open file. A file that the guest itself unlinks, renames or makes read-only stays usable while it is
//! open. But if the *host* removes, moves or replaces a file that the guest has open or still has cached, or its
//! directory loses search permission, reads and writes may fail, as on NFS. Appends from the guest and the host to one
//! file can overwrite each other.
//!
//! An overlay cannot follow a name to a new inode. So beneath one, as in the project, the server knows a file by its
//! name alone, and one that the host replaces looks edited in place, even to a process that has it open.
//!
//! Requests are served one at a time, so a slow `fsync` delays the others.

mod attributes;
mod changes;
mod descriptors;
mod filter;
mod listing;
mod name;
pub mod news;
mod protocol;
mod replica;
mod resolve;
mod table;
mod tree;
mod watch;

use std::sync::{Arc, Mutex};

use chock_common::Context as _;
use chock_common::lock;
use fuse_backend_rs::abi::fuse_abi::{InHeader, InitOut, IoctlOut, Opcode, OutHeader};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{Reader, VirtioFsWriter};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vm_memory::ByteValued;

pub use self::descriptors::{MAX_CACHED, MAX_PINNED};
pub use self::filter::{Change, Filter, View};
use self::protocol::Protocol;
use self::replica::Replica;
use self::table::ROOT;
use self::tree::Tree;
pub use self::watch::MAX_WATCHES;
use crate::config::Shares;
use crate::error::{Error, Fault};
use crate::memory::Memory;
use crate::virtio::{Chain, Device, MAX_CHAIN_DESCRIPTORS, Model, Next, Queue};

const TAG: &[u8] = b"chock";
const TAG_BYTES: usize = 36;
/// The inode table may take this fraction of the guest's memory size. An inode costs the guest itself more than three
/// times what it costs here, so an honest guest runs out first, and forgets some.
const TABLE_FRACTION: u64 = 3;
/// `FUSE_NO_EXPORT_SUPPORT` in the second word of flags, which fuse-backend-rs cannot set. With file handles, an overlay
/// would tie a file that it has copied up to the original, and call it stale once the host removes that.
const NO_FILE_HANDLES: u32 = 1 << (38 - 32);

pub struct FileServer {
    server: Server<Protocol>,
    tree: Arc<Mutex<Tree>>,
    replica: Replica,
}

impl FileServer {
    pub fn new(shares: Shares, guest_memory_bytes: u64) -> Result<Self, Error> {
        let tree = Tree::new(shares, guest_memory_bytes / TABLE_FRACTION).doing("identify the withheld files")?;
        let tree = Arc::new(Mutex::new(tree));
        Ok(Self { server: Server::new(Protocol(Arc::clone(&tree))), tree, replica: Replica::new()? })
    }

    fn answer(&self, chain: &Chain<'_>, memory: &Memory) -> Result<usize, Fault> {
        let mut request = InHeader::default();
        chain.read(0, request.as_mut_slice())?;
        let has_room_for_news = chain.writable().len() >= size_of::<(OutHeader, IoctlOut)>() + news::REPLY_BYTES;
        if request.opcode == Opcode::Ioctl as u32 && request.nodeid == ROOT && has_room_for_news {
            return self.tell_news(request.unique, chain);
        }
        let replica = self.replica.of(chain).ok_or(Fault::BrokenChain)?;
        let reader = Reader::from_descriptor_chain(memory, replica.clone()).map_err(|_| Fault::OutOfRange)?;
        let writer = VirtioFsWriter::new(memory, replica).map_err(|_| Fault::OutOfRange)?;
        let error = match self.server.handle_message(reader, writer.into(), None, None) {
            // The server answers this one but does not count the bytes.
            Ok(_) if request.opcode == Opcode::Destroy as u32 => 0,
            Ok(written) if request.opcode == Opcode::Init as u32 && written == size_of::<(OutHeader, InitOut)>() => {
                let flags = size_of::<OutHeader>() + std::mem::offset_of!(InitOut, flags2);
                return chain.write(flags, &NO_FILE_HANDLES.to_le_bytes()).map(|()| written);
            }
            Ok(written) => return Ok(written),
            Err(_) => -libc::EINVAL,
        };
        let reply = OutHeader { len: 16, error, unique: request.unique };
        // Some requests come with no room for a reply.
        Ok(chain.write(0, reply.as_slice()).map_or(0, |()| size_of::<OutHeader>()))
    }

    /// fuse-backend-rs can answer an `ioctl` only with bytes that outlive the request.
    fn tell_news(&self, unique: u64, chain: &Chain<'_>) -> Result<usize, Fault> {
        let (paths, result) = lock(&self.tree).tell();
        let written = size_of::<(OutHeader, IoctlOut)>() + paths.len();
        let header = OutHeader { len: written.try_into().map_err(|_| Fault::OversizedChain)?, error: 0, unique };
        let reply = [header.as_slice(), IoctlOut { result, ..IoctlOut::default() }.as_slice(), &paths].concat();
        chain.write(0, &reply).map(|()| written)
    }
}

impl Device for FileServer {
    fn model(&self) -> Model {
        let mut config = TAG.to_vec();
        config.resize(TAG_BYTES, 0);
        // The number of request queues.
        config.extend(1u32.to_le_bytes());
        // Linux sizes its reads and writes by the request queue, and this one has room for 1 MiB.
        let queue_sizes = &[256, MAX_CHAIN_DESCRIPTORS];
        Model { name: "file", id: VIRTIO_ID_FS, features: 0, queue_sizes, config, host_events: None }
    }

    fn process(&mut self, queues: &mut [Queue], memory: &Memory) -> Result<Next, Fault> {
        let mut more = false;
        for queue in queues {
            more |= queue.serve(memory, |chain| self.answer(chain, memory))?;
        }
        let sweep = lock(&self.tree).descriptors.sweep();
        Ok(if more { Next::Now } else { sweep.map_or(Next::OnEvent, Next::Within) })
    }

    /// Each file is found again by its name. One that has none left is lost.
    fn state(&self) -> postcard::Result<Vec<u8>> {
        let tree = lock(&self.tree);
        postcard::to_stdvec(&(&tree.table, &tree.presenter.devices))
    }

    fn restore(&mut self, state: &[u8]) -> postcard::Result<()> {
        let tree = &mut *lock(&self.tree);
        (tree.table, tree.presenter.devices) = postcard::from_bytes(state)?;
        tree.find_copies();
        Ok(())
    }

    fn reset(&mut self) {
        lock(&self.tree).clear();
    }
}

//! An empty ext4 filesystem, written without `mkfs`. The kernel's `Documentation/filesystems/ext4` has the offsets.
//!
//! The file starts as one hole, so inode tables and the journal are zero already. Every group but the first and the
//! last is marked uninitialised, and the kernel works its bitmaps out on first use. That leaves nine small writes.
//!
//! ```text
//! group 0   superblock, descriptors, block bitmap, inode bitmap, inode table, /, /lost+found, journal
//! group N   block bitmap, inode bitmap, inode table
//! ```

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::time::{SystemTime, UNIX_EPOCH};

use chock_common::Context as _;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Error, Result};

/// The sizes in bytes that [`format_scratch`] accepts.
pub const SCRATCH_SIZES: RangeInclusive<u64> = (16 << 20)..=(8 << 40);

const BLOCK: u32 = 4096;
const BLOCKS_PER_GROUP: u32 = BLOCK * 8;
/// Generous, as source trees and package caches are made of small files.
const BLOCKS_PER_INODE: u32 = 2;
const INODE: u32 = 256;
const EXTRA_INODE_BYTES: u16 = 32;
const DESCRIPTOR: u32 = 32;
const JOURNAL_BLOCKS: RangeInclusive<u32> = 1024..=16384;

const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
/// The first that is not reserved, and the last that is used.
const LOST_AND_FOUND_INODE: u32 = 11;

/// has_journal, ext_attr, dir_index, and sparse_super2, which allows a filesystem with no backup superblock.
const COMPATIBLE_FEATURES: u32 = 0x4 | 0x8 | 0x20 | 0x200;
/// filetype, extents.
const INCOMPATIBLE_FEATURES: u32 = 0x2 | 0x40;
/// sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize.
const READ_ONLY_FEATURES: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

const INODES_UNINITIALISED: u16 = 0x1;
const BLOCKS_UNINITIALISED: u16 = 0x2;
const INODE_TABLE_ZEROED: u16 = 0x4;

/// Replaces the content of `file`, a regular file, with a sparse, empty, journalled ext4 of `bytes` bytes.
pub fn format_scratch(file: &File, bytes: u64) -> Result<()> {
    if !SCRATCH_SIZES.contains(&bytes) {
        return Err(Error::ScratchSize(bytes));
    }
    let blocks = u32::try_from(bytes / u64::from(BLOCK)).ok();
    let layout = Layout::new(blocks.ok_or(Error::ScratchSize(bytes))?);
    if !keeps_holes(file).doing("format the scratch disk")? {
        return Err(Error::NoHoles(bytes));
    }
    let format = || {
        file.set_len(0)?;
        file.set_len(bytes)?;
        layout.write(file)
    };
    Ok(format().doing("format the scratch disk")?)
}

/// eCryptfs and FAT write out every byte by which a file grows.
fn keeps_holes(file: &File) -> std::io::Result<bool> {
    const TRIAL_BYTES: u64 = 1 << 20;
    file.set_len(0)?;
    file.set_len(TRIAL_BYTES)?;
    Ok(std::os::unix::fs::MetadataExt::blocks(&file.metadata()?) * 512 < TRIAL_BYTES)
}

/// A structure on disk, filled in by offset.
struct Record(Vec<u8>);

impl Record {
    fn new(size: u32) -> Self {
        Self(vec![0; size as usize])
    }

    fn bytes(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn u16(self, offset: usize, value: u16) -> Self {
        self.bytes(offset, &value.to_le_bytes())
    }

    /// A count within one group, which always fits 16 bits.
    fn count(self, offset: usize, value: u32) -> Self {
        self.bytes(offset, &value.to_le_bytes()[..2])
    }

    fn u32(self, offset: usize, value: u32) -> Self {
        self.bytes(offset, &value.to_le_bytes())
    }
}

struct Layout {
    blocks: u32,
    groups: u32,
    inodes_per_group: u32,
    inode_table_blocks: u32,
    journal_blocks: u32,
}

impl Layout {
    fn new(mut blocks: u32) -> Self {
        let inode_table_blocks = blocks.min(BLOCKS_PER_GROUP) / BLOCKS_PER_INODE * INODE / BLOCK;
        // A last group with no room beside its own tables is left out.
        if blocks % BLOCKS_PER_GROUP <= 2 + inode_table_blocks {
            blocks -= blocks % BLOCKS_PER_GROUP;
        }
        Self {
            blocks,
            groups: blocks.div_ceil(BLOCKS_PER_GROUP),
            inodes_per_group: inode_table_blocks * (BLOCK / INODE),
            inode_table_blocks,
            journal_blocks: (blocks / 64).clamp(*JOURNAL_BLOCKS.start(), *JOURNAL_BLOCKS.end()),
        }
    }

    /// The inode bitmap and the inode table follow it.
    fn block_bitmap(&self, group: u32) -> u32 {
        if group == 0 { 1 + (self.groups * DESCRIPTOR).div_ceil(BLOCK) } else { group * BLOCKS_PER_GROUP }
    }

    /// The root directory's block. That of `lost+found` and the journal follow it.
    fn root_directory(&self) -> u32 {
        self.block_bitmap(0) + 2 + self.inode_table_blocks
    }

    fn blocks_in(&self, group: u32) -> u32 {
        (self.blocks - group * BLOCKS_PER_GROUP).min(BLOCKS_PER_GROUP)
    }

    fn blocks_used_in(&self, group: u32) -> u32 {
        if group == 0 { self.root_directory() + 2 + self.journal_blocks } else { 2 + self.inode_table_blocks }
    }

    fn write(&self, file: &File) -> io::Result<()> {
        let (mut uuid, mut hash_seed) = ([0; 16], [0; 16]);
        getrandom(&mut uuid, GetRandomFlags::empty())?;
        getrandom(&mut hash_seed, GetRandomFlags::empty())?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let now = u32::try_from(now).unwrap_or(u32::MAX);
        let write = |block: u32, bytes: &[u8]| file.write_all_at(bytes, u64::from(block) * u64::from(BLOCK));

        file.write_all_at(&self.superblock(&uuid, &hash_seed, now).0, 1024)?;
        write(1, &(0..self.groups).map(|group| self.descriptor(group, &uuid).0).collect::<Vec<_>>().concat())?;
        for group in [0, self.groups - 1] {
            write(self.block_bitmap(group), &bitmap(self.blocks_used_in(group), self.blocks_in(group)))?;
        }
        write(self.block_bitmap(0) + 1, &bitmap(LOST_AND_FOUND_INODE, self.inodes_per_group))?;
        write(self.block_bitmap(0) + 2, &self.first_inodes(now).0)?;
        let root = self.root_directory();
        write(root, &directory(&[(".", ROOT_INODE), ("..", ROOT_INODE), ("lost+found", LOST_AND_FOUND_INODE)]))?;
        write(root + 1, &directory(&[(".", LOST_AND_FOUND_INODE), ("..", ROOT_INODE)]))?;
        write(root + 2, &self.journal_superblock(&uuid).0)
    }

    fn superblock(&self, uuid: &[u8], hash_seed: &[u8], now: u32) -> Record {
        let inodes = self.groups * self.inodes_per_group;
        let used: u32 = (0..self.groups).map(|group| self.blocks_used_in(group)).sum();
        let log_block_size = (BLOCK / 1024).ilog2();
        Record::new(1024)
            .u32(0x00, inodes)
            .u32(0x04, self.blocks)
            .u32(0x0C, self.blocks - used)
            .u32(0x10, inodes - LOST_AND_FOUND_INODE)
            .u32(0x18, log_block_size)
            .u32(0x1C, log_block_size) // A cluster is a block.
            .u32(0x20, BLOCKS_PER_GROUP)
            .u32(0x24, BLOCKS_PER_GROUP)
            .u32(0x28, self.inodes_per_group)
            .u32(0x30, now) // Last written.
            .u16(0x36, u16::MAX) // No check is due after any number of mounts.
            .u16(0x38, 0xEF53) // Magic.
            .u16(0x3A, 1) // Clean.
            .u16(0x3C, 2) // Read-only after an error.
            .u32(0x40, now) // Last checked.
            .u32(0x4C, 1) // The revision with sized inodes.
            .u32(0x54, LOST_AND_FOUND_INODE)
            .count(0x58, INODE)
            .u32(0x5C, COMPATIBLE_FEATURES)
            .u32(0x60, INCOMPATIBLE_FEATURES)
            .u32(0x64, READ_ONLY_FEATURES)
            .bytes(0x68, uuid)
            .u32(0xE0, JOURNAL_INODE)
            .bytes(0xEC, hash_seed)
            .bytes(0xFC, &[1]) // Directories are hashed with half MD4,
            .u32(0x160, 2) // of unsigned characters.
            .u16(0x15C, EXTRA_INODE_BYTES)
            .u16(0x15E, EXTRA_INODE_BYTES)
    }

    fn descriptor(&self, group: u32, uuid: &[u8]) -> Record {
        let (inodes_used, directories, flags) = match group {
            0 => (LOST_AND_FOUND_INODE, 2, 0),
            last if last == self.groups - 1 => (0, 0, INODES_UNINITIALISED),
            _ => (0, 0, INODES_UNINITIALISED | BLOCKS_UNINITIALISED),
        };
        let bitmap = self.block_bitmap(group);
        let descriptor = Record::new(DESCRIPTOR)
            .u32(0x00, bitmap)
            .u32(0x04, bitmap + 1)
            .u32(0x08, bitmap + 2)
            .count(0x0C, self.blocks_in(group) - self.blocks_used_in(group))
            .count(0x0E, self.inodes_per_group - inodes_used)
            .u16(0x10, directories)
            .u16(0x12, flags | INODE_TABLE_ZEROED)
            .count(0x1C, self.inodes_per_group - inodes_used); // Never used, at the table's end.
        let checksum = [uuid, &group.to_le_bytes(), &descriptor.0[..0x1E]].into_iter().fold(u16::MAX, crc16);
        descriptor.u16(0x1E, checksum)
    }

    fn first_inodes(&self, now: u32) -> Record {
        let root = self.root_directory();
        let inodes = [
            (ROOT_INODE, libc::S_IFDIR | 0o755, 3, root, 1),
            (JOURNAL_INODE, libc::S_IFREG | 0o600, 1, root + 2, self.journal_blocks),
            (LOST_AND_FOUND_INODE, libc::S_IFDIR | 0o700, 2, root + 1, 1),
        ];
        inodes.into_iter().fold(Record::new(BLOCK), |table, (number, mode, links, start, blocks)| {
            let inode = Record::new(INODE)
                .count(0x00, mode)
                .u32(0x04, blocks * BLOCK)
                .bytes(0x08, &now.to_le_bytes().repeat(3)) // Accessed, changed, modified.
                .u16(0x1A, links)
                .u32(0x1C, blocks * (BLOCK / 512))
                .u32(0x20, 0x80000) // Uses extents:
                .u16(0x28, 0xF30A) // their magic,
                .u16(0x2A, 1) // one,
                .u16(0x2C, 4) // of at most four,
                .count(0x38, blocks)
                .u32(0x3C, start)
                .u16(0x80, EXTRA_INODE_BYTES);
            table.bytes(((number - 1) * INODE) as usize, &inode.0)
        })
    }

    fn journal_superblock(&self, uuid: &[u8]) -> Record {
        // Magic, a version 2 superblock, unused, block size, length, the log's first block, the first transaction.
        let header = [0xC03B_3998, 4, 0, BLOCK, self.journal_blocks, 1, 1].map(u32::to_be_bytes);
        let users = 1u32.to_be_bytes();
        Record::new(1024).bytes(0, header.as_flattened()).bytes(0x30, uuid).bytes(0x40, &users)
    }
}

/// The first `used` bits are set, and so are those past `length`, which stand for nothing.
fn bitmap(used: u32, length: u32) -> Vec<u8> {
    let bits_below = |limit: u32, byte: u32| !u8::MAX.unbounded_shl(limit.saturating_sub(byte * 8));
    (0..BLOCK).map(|byte| bits_below(used, byte) | !bits_below(length, byte)).collect()
}

/// One block that lists these directories.
fn directory(entries: &[(&str, u32)]) -> Vec<u8> {
    const IS_DIRECTORY: u8 = 2;
    let mut block = Vec::new();
    let mut left = BLOCK;
    for (index, (name, inode)) in entries.iter().enumerate() {
        let name_length = u8::try_from(name.len()).unwrap_or(u8::MAX);
        let length = if index + 1 == entries.len() { left } else { 8 + u32::from(name_length).next_multiple_of(4) };
        let entry = Record::new(length).u32(0, *inode).count(4, length).bytes(6, &[name_length, IS_DIRECTORY]);
        block.extend(entry.bytes(8, name.as_bytes()).0);
        left -= length;
    }
    block
}

fn crc16(crc: u16, bytes: &[u8]) -> u16 {
    const TABLE: [u16; 256] = {
        let mut table = [0; 256];
        let mut byte = 0;
        while byte < 256 {
            let (mut crc, mut bit) = (byte, 0);
            while bit < 8 {
                crc = (crc >> 1) ^ ((crc & 1) * 0xA001);
                bit += 1;
            }
            table[byte as usize] = crc;
            byte += 1;
        }
        table
    };
    bytes.iter().fold(crc, |crc, byte| (crc >> 8) ^ TABLE[usize::from((crc ^ u16::from(*byte)) & 0xFF)])
}

//! A change set that has been checked. Whoever wrote the stream is taken to be hostile.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use chock_common::Context as _;
use rustix::io::Errno;

use crate::content::Content;
use crate::format::Format;
use crate::stream::{Entry, FORMAT, MAX_ENTRIES, MAX_LINK_BYTES, MAX_RECORD_BYTES, too_many_entries};
use crate::{RelativePath, Result};

/// Entries that form a tree: every path is valid, appears once, and lies in a directory of the set.
pub(crate) struct ChangeSet {
    storage: Storage,
    entries: BTreeMap<RelativePath, Located>,
}

/// Where the files' content is.
enum Storage {
    Stream(File),
    /// In a workspace on this host, so that nothing is stored twice. `lower` is the project, beneath an overlay.
    Layers {
        /// The upper directory or the copy, after those that a fork has inherited.
        uppers: Vec<OwnedFd>,
        lower: Option<OwnedFd>,
    },
}

pub(crate) struct Located {
    pub(crate) entry: Entry,
    pub(crate) place: Place,
}

pub(crate) enum Place {
    /// At this offset in the stream.
    Stream(u64),
    /// At its own path in the upper directory or the copy that has this number.
    Upper(usize),
    /// At this path in the project, from which a renamed directory has taken it.
    Lower(RelativePath),
}

/// What the sandbox sees at a path.
pub(crate) enum Seen<'a> {
    Own(&'a Entry),
    Nothing,
    /// Whatever the project has there.
    Project,
}

impl ChangeSet {
    /// For entries that this process has listed.
    pub(crate) fn in_layers(
        entries: BTreeMap<RelativePath, Located>,
        uppers: Vec<OwnedFd>,
        lower: Option<OwnedFd>,
    ) -> Self {
        Self { storage: Storage::Layers { uppers, lower }, entries }
    }

    pub(crate) fn validate(mut file: File) -> Result<Self> {
        let file_size = file.metadata().doing_to("inspect the", FORMAT.what)?.len();
        file.rewind().doing_to("read the", FORMAT.what)?;
        let mut input = BufReader::new(&file);
        FORMAT.check_header(&mut input)?;
        let cut_short = || FORMAT.malformed("it was cut short");
        let mut entries = BTreeMap::<RelativePath, Located>::new();
        let (mut offset, mut record_bytes) = (Format::HEADER_BYTES, 0);
        loop {
            let mut length = [0; 2];
            input.read_exact(&mut length).map_err(|_| cut_short())?;
            let mut record = vec![0; u16::from_le_bytes(length).into()];
            input.read_exact(&mut record).map_err(|_| cut_short())?;
            offset += 2 + record.len() as u64;
            record_bytes += record.len() as u64;
            if record.is_empty() {
                break;
            }
            if entries.len() >= MAX_ENTRIES || record_bytes > MAX_RECORD_BYTES {
                return Err(too_many_entries());
            }
            let (path, entry) = check_record(&record, &entries)?;
            let place = Place::Stream(offset);
            if let Entry::File { size, .. } = entry {
                offset = offset.checked_add(size).filter(|&end| end <= file_size).ok_or_else(cut_short)?;
                input.seek_relative(size.cast_signed()).doing_to("read the", FORMAT.what)?;
            }
            entries.insert(path, Located { entry, place });
        }
        if offset != file_size {
            return Err(FORMAT.malformed("data follows its end"));
        }
        Ok(Self { storage: Storage::Stream(file), entries })
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&RelativePath, &Entry)> {
        self.entries.iter().map(|(path, located)| (path, &located.entry))
    }

    /// The entries at and beneath `directory`.
    pub(crate) fn beneath(&self, directory: &RelativePath) -> impl Iterator<Item = (&RelativePath, &Entry)> {
        let entries = self.entries.range(directory..).take_while(move |(path, _)| path.starts_with(directory));
        entries.map(|(path, located)| (path, &located.entry))
    }

    pub(crate) fn get(&self, path: &RelativePath) -> Option<&Entry> {
        self.entries.get(path).map(|located| &located.entry)
    }

    pub(crate) fn seen_at(&self, path: &RelativePath) -> Seen<'_> {
        match self.get(path) {
            Some(Entry::Removed) => Seen::Nothing,
            Some(entry) => Seen::Own(entry),
            None => match path.ancestors().find_map(|ancestor| self.get(&ancestor)) {
                None | Some(Entry::Directory { complete: false }) => Seen::Project,
                Some(_) => Seen::Nothing,
            },
        }
    }

    /// The content of the file at `path`; empty if there is none.
    pub(crate) fn content(&self, path: &RelativePath) -> impl Read + use<'_> {
        let Some(Located { entry: Entry::File { size, .. }, place }) = self.entries.get(path) else {
            return Content::Unreadable(Errno::NOENT).take(0);
        };
        let content = match (&self.storage, place) {
            (Storage::Stream(stream), &Place::Stream(offset)) => Content::InStream { stream, offset },
            _ => self
                .in_layer(path)
                .map_or(Content::Unreadable(Errno::NOENT), |(layer, path)| Content::in_layer(layer, path)),
        };
        content.take(*size)
    }

    /// The same for a reader that needs the file as it is now, with its present length.
    pub(crate) fn open(&self, path: &RelativePath) -> io::Result<File> {
        let (layer, path) = self.in_layer(path).ok_or_else(|| io::Error::other("it is not in a workspace"))?;
        crate::content::open_in_layer(layer, path)
    }

    fn in_layer(&self, path: &RelativePath) -> Option<(BorrowedFd<'_>, &RelativePath)> {
        let (Storage::Layers { uppers, lower }, (path, located)) = (&self.storage, self.entries.get_key_value(path)?)
        else {
            return None;
        };
        match &located.place {
            Place::Upper(number) => Some((uppers.get(*number)?.as_fd(), path)),
            Place::Lower(path) => Some((lower.as_ref()?.as_fd(), path)),
            Place::Stream(_) => None,
        }
    }
}

fn check_record(record: &[u8], earlier: &BTreeMap<RelativePath, Located>) -> Result<(RelativePath, Entry)> {
    let Ok(((path, mut entry), [])) = postcard::take_from_bytes::<(Vec<u8>, Entry)>(record) else {
        return Err(FORMAT.malformed("a record is garbled"));
    };
    let path = RelativePath::new(path).map_err(|error| FORMAT.malformed(error))?;
    if path <= *earlier.last_key_value().map_or(&RelativePath::ROOT, |(last, _)| last) {
        return Err(FORMAT.malformed(format_args!("{path} is repeated or out of order")));
    }
    let parent = path.parent();
    let parent_is_complete = match earlier.get(&parent) {
        Some(Located { entry: Entry::Directory { complete }, .. }) => *complete,
        None if parent.is_root() => false,
        _ => return Err(FORMAT.malformed(format_args!("{path} is not in a directory"))),
    };
    match &mut entry {
        Entry::Directory { complete } => *complete |= parent_is_complete,
        Entry::Link { target } if target.is_empty() || target.len() > MAX_LINK_BYTES || target.contains(&0) => {
            return Err(FORMAT.malformed(format_args!("the link {path} has no valid target")));
        }
        _ => {}
    }
    Ok((path, entry))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const DIRECTORY: Entry = Entry::Directory { complete: false };

    fn file(size: u64) -> Entry {
        Entry::File { size, executable: false, inherited: false }
    }

    fn link(target: &[u8]) -> Entry {
        Entry::Link { target: target.to_vec() }
    }

    fn stream(records: &[(&str, Entry)]) -> Vec<u8> {
        let mut bytes = FORMAT.header();
        for (path, entry) in records {
            let record = postcard::to_stdvec(&(path.as_bytes(), entry)).unwrap();
            bytes.extend(u16::try_from(record.len()).unwrap().to_le_bytes());
            bytes.extend(record);
            if let Entry::File { size: 3, .. } = entry {
                bytes.extend(b"abc");
            }
        }
        [bytes, vec![0; 2]].concat()
    }

    fn validate(bytes: &[u8]) -> Result<ChangeSet> {
        let mut file = File::from(rustix::fs::memfd_create("set", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.write_all(bytes).unwrap();
        ChangeSet::validate(file)
    }

    fn sound() -> Vec<u8> {
        stream(&[("a", DIRECTORY), ("a/f", file(3)), ("a/l", link(b"f")), ("b", Entry::Removed)])
    }

    #[test]
    fn a_sound_stream_is_read_back() {
        let set = validate(&sound()).unwrap();
        assert_eq!(set.entries().count(), 4);
        assert_eq!(io::read_to_string(set.content(&RelativePath::new("a/f").unwrap())).unwrap(), "abc");
    }

    #[test]
    fn one_bad_record_rejects_the_whole_set() {
        let cases = [
            (stream(&[("/abs", file(0))]), "not a path inside"),
            (stream(&[("../up", file(0))]), "not a path inside"),
            (stream(&[("nul\0", file(0))]), "not a path inside"),
            (stream(&[("", DIRECTORY)]), "out of order"),
            (stream(&[("a", link(b"x")), ("a", DIRECTORY)]), "repeated"),
            (stream(&[("b", file(0)), ("a", file(0))]), "out of order"),
            (stream(&[("a", link(b"x")), ("a/f", file(0))]), "not in a directory"),
            (stream(&[("a/f", file(0))]), "not in a directory"),
            (stream(&[("a", link(b""))]), "no valid target"),
            (stream(&[("a", file(u64::MAX))]), "cut short"),
            ([sound(), vec![0]].concat(), "follows its end"),
            ([&FORMAT.magic[..], &[9, 0, 0, 0]].concat(), "version 9"),
        ];
        for (bytes, expected) in cases {
            let error = validate(&bytes).err().expect(expected).to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn no_prefix_of_a_stream_passes_and_no_damage_panics() {
        let sound = sound();
        for end in 0..sound.len() {
            assert!(validate(&sound[..end]).is_err(), "{end} bytes passed");
            for value in [0, 1, 2, b'.', b'/', 0x7f, 0x80, 0xff] {
                let mut damaged = sound.clone();
                damaged[end] = value;
                if let Ok(set) = validate(&damaged) {
                    assert!(set.entries().all(|(path, _)| RelativePath::new(path.as_bytes()).is_ok()));
                }
            }
        }
    }
}

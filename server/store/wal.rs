//! The write-ahead log: the latest commits, which sled may not have yet.
//!
//! The file has a fixed size and is written out when it is made, so a commit's sync saves no metadata. It has a header
//! and two halves. One half takes commits while sled takes in those of the other.
//!
//! ```text
//! header   SALT CHECKSUM
//! record   CHECKSUM LENGTH NUMBER CHANGES
//! ```
//!
//! Each starts on a sector of its own, so a power cut cannot tear one that was synced. The checksum covers the salt,
//! which keeps a user's text that is left over from an earlier round from passing for a record.
//!
//! Every record is written twice. After a power cut, a last record that was damaged would otherwise pass for a torn one.

use std::{collections::BTreeMap, fs, io, os::unix::fs::FileExt, path::Path};

use sled::IVec;

use super::{StoreError, damaged};

pub const FILE: &str = "wal";
/// What the kernel and most disks write at a time.
const SECTOR_BYTES: usize = 4096;
const HALF_BYTES: usize = 2 << 20;
/// Leaves room in a half for the keys that a deleted range stands for.
pub const COMMIT_BYTES: usize = HALF_BYTES / 2 - (64 << 10);
const FILE_BYTES: usize = SECTOR_BYTES + 2 * HALF_BYTES;
const SALT_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = size_of::<u32>();

/// A key, and its new value or `None` to delete it.
pub type Change = (IVec, Option<IVec>);

pub struct Wal {
    file: fs::File,
    salt: [u8; SALT_BYTES],
    half: usize,
    /// Of the half in use.
    used: usize,
}

/// Both copies of a commit, as the log has them.
pub struct Record(Vec<u8>);

/// The contents of a new log.
pub fn empty() -> Vec<u8> {
    let (salt, mut bytes) = (uuid::Uuid::new_v4().into_bytes(), vec![0; FILE_BYTES]);
    bytes[..SALT_BYTES].copy_from_slice(&salt);
    bytes[SALT_BYTES..][..CHECKSUM_BYTES].copy_from_slice(&checksum(&salt, &[]));
    bytes
}

impl Wal {
    /// The changes of each commit after `stored`, in order. It fails if one is lost that a later one follows.
    pub fn read(folder: &Path, stored: u64) -> Result<Vec<Vec<Change>>, StoreError> {
        let path = folder.join(FILE);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read.map_err(StoreError::io(&path))?,
        };
        let header = bytes.split_at_checked(SALT_BYTES).filter(|(salt, rest)| rest.starts_with(&checksum(salt, &[])));
        let Some((salt, _)) = header.filter(|_| bytes.len() == FILE_BYTES) else {
            return Err(damaged(format!("{} is missing or altered", path.display())));
        };
        let records = (0..bytes.len()).step_by(SECTOR_BYTES).filter_map(|at| parse(salt, &bytes[at..], stored));
        let in_order = BTreeMap::from_iter(records).into_iter().zip(stored + 1..);
        let decode = |((number, changes), expected): ((u64, &[u8]), u64)| {
            if number != expected {
                return Err(damaged(format!("it lacks commit {expected}")));
            }
            let changes: Vec<(&[u8], Option<&[u8]>)> = postcard::from_bytes(changes).map_err(damaged)?;
            Ok(changes.into_iter().map(|(key, value)| (key.into(), value.map(Into::into))).collect())
        };
        in_order.map(decode).collect()
    }

    /// The file must be [`empty`].
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let (mut salt, path) = ([0; SALT_BYTES], folder.join(FILE));
        let file = fs::File::options().read(true).write(true).open(&path).map_err(StoreError::io(&path))?;
        file.read_exact_at(&mut salt, 0).map_err(StoreError::io(&path))?;
        Ok(Self { file, salt, half: 0, used: 0 })
    }

    /// `None` if the commit is too large for the log.
    pub fn encode(&self, number: u64, changes: &[Change]) -> Option<Record> {
        let changes = changes.iter().map(|(key, value)| (Bytes(key), value.as_deref().map(Bytes)));
        let changes = postcard::to_stdvec(&Vec::from_iter(changes)).ok()?;
        let length = u32::try_from(changes.len()).ok()?;
        let mut record = [&[0; CHECKSUM_BYTES][..], &length.to_be_bytes(), &number.to_be_bytes(), &changes].concat();
        let sum = checksum(&self.salt, &record[CHECKSUM_BYTES..]);
        record[..CHECKSUM_BYTES].copy_from_slice(&sum);
        record.resize(record.len().next_multiple_of(SECTOR_BYTES), 0);
        record.extend_from_within(..);
        (record.len() <= HALF_BYTES).then_some(Record(record))
    }

    pub fn has_room_for(&self, record: &Record) -> bool {
        self.used + record.0.len() <= HALF_BYTES
    }

    /// sled must have made all of the other half durable.
    pub fn switch_halves(&mut self) {
        (self.half, self.used) = (1 - self.half, 0);
    }

    /// Returns once the record would survive a power cut.
    pub fn append(&mut self, Record(bytes): &Record) -> io::Result<()> {
        self.file.write_all_at(bytes, (SECTOR_BYTES + self.half * HALF_BYTES + self.used) as u64)?;
        self.used += bytes.len();
        self.file.sync_data()
    }
}

/// A plain slice would be written byte by byte.
struct Bytes<'a>(&'a [u8]);

impl serde::Serialize for Bytes<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

fn checksum(salt: &[u8], bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(salt);
    sum.update(bytes);
    sum.finalize().to_be_bytes()
}

/// The number and the changes of the record that `bytes` start with, if that is whole and comes after `stored`.
fn parse<'a>(salt: &[u8], bytes: &'a [u8], stored: u64) -> Option<(u64, &'a [u8])> {
    let (sum, covered) = bytes.split_first_chunk::<CHECKSUM_BYTES>()?;
    let (length, rest) = covered.split_first_chunk()?;
    let (number, rest) = rest.split_first_chunk()?;
    let (number, changes) = (u64::from_be_bytes(*number), rest.get(..u32::from_be_bytes(*length) as usize)?);
    let covered = &covered[..covered.len() - rest.len() + changes.len()];
    (number > stored && checksum(salt, covered) == *sum).then_some((number, changes))
}

#[test]
fn one_copy_of_a_record_is_enough_and_only_the_last_record_may_be_torn() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    fs::write(folder.join(FILE), empty()).unwrap();
    let mut wal = Wal::open(folder).unwrap();
    let commit = |number: u64| vec![(b"key".into(), Some(vec![number as u8; 600].into())), (b"gone".into(), None)];
    for number in 1..=6 {
        wal.append(&wal.encode(number, &commit(number)).unwrap()).unwrap();
        // Commit 6 takes the place of commit 1.
        if number == 3 || number == 5 {
            wal.switch_halves();
        }
    }
    assert_eq!(Wal::read(folder, 3).unwrap(), [4, 5, 6].map(commit));
    assert!(Wal::read(folder, 0).unwrap_err().to_string().contains("lacks commit 1"));
    let spoil = |sector: usize| wal.file.write_all_at(b"spoilt", (sector * SECTOR_BYTES) as u64 + 100).unwrap();
    let second_half = 1 + HALF_BYTES / SECTOR_BYTES;
    [1, second_half + 1].into_iter().for_each(spoil);
    assert_eq!(Wal::read(folder, 3).unwrap(), [4, 5, 6].map(commit));
    spoil(2);
    assert_eq!(Wal::read(folder, 3).unwrap(), [4, 5].map(commit));
    spoil(second_half);
    assert!(Wal::read(folder, 3).unwrap_err().to_string().contains("lacks commit 4"));
    assert!(wal.encode(7, &[(b"key".into(), Some(vec![0; HALF_BYTES / 2].into()))]).is_none());
    wal.file.write_all_at(b"flipped", 0).unwrap();
    assert!(Wal::read(folder, 6).unwrap_err().to_string().contains("missing or altered"));
}

//! The header of a vsock packet.

pub const HEADER_BYTES: usize = 44;
pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a [`SHUTDOWN`]: what its sender will do no more.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub source_cid: u64,
    pub target_cid: u64,
    pub source_port: u32,
    pub target_port: u32,
    /// Of the payload.
    pub len: u32,
    pub kind: u16,
    pub operation: u16,
    pub flags: u32,
    /// How many bytes the sender can hold for this connection.
    pub window: u32,
    /// How many bytes the sender has passed on so far, wrapping.
    pub forwarded: u32,
}

impl Header {
    pub fn decode(bytes: [u8; HEADER_BYTES]) -> Self {
        fn take<const N: usize>(bytes: &mut impl Iterator<Item = u8>) -> [u8; N] {
            std::array::from_fn(|_| bytes.next().unwrap_or(0))
        }
        let bytes = &mut bytes.into_iter();
        Self {
            source_cid: u64::from_le_bytes(take(bytes)),
            target_cid: u64::from_le_bytes(take(bytes)),
            source_port: u32::from_le_bytes(take(bytes)),
            target_port: u32::from_le_bytes(take(bytes)),
            len: u32::from_le_bytes(take(bytes)),
            kind: u16::from_le_bytes(take(bytes)),
            operation: u16::from_le_bytes(take(bytes)),
            flags: u32::from_le_bytes(take(bytes)),
            window: u32::from_le_bytes(take(bytes)),
            forwarded: u32::from_le_bytes(take(bytes)),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        [
            self.source_cid.to_le_bytes().as_slice(),
            &self.target_cid.to_le_bytes(),
            &self.source_port.to_le_bytes(),
            &self.target_port.to_le_bytes(),
            &self.len.to_le_bytes(),
            &self.kind.to_le_bytes(),
            &self.operation.to_le_bytes(),
            &self.flags.to_le_bytes(),
            &self.window.to_le_bytes(),
            &self.forwarded.to_le_bytes(),
        ]
        .concat()
    }

    /// The packet that refuses this one.
    pub(super) fn refusal(&self) -> Self {
        Self {
            source_cid: self.target_cid,
            target_cid: self.source_cid,
            source_port: self.target_port,
            target_port: self.source_port,
            kind: self.kind,
            operation: RESET,
            ..Self::default()
        }
    }
}

/// What tells one connection from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ports {
    pub guest: u32,
    pub host: u32,
}

impl Ports {
    pub fn token(self) -> u64 {
        u64::from(self.guest) << 32 | u64::from(self.host)
    }

    pub fn from_token(token: u64) -> Self {
        Self { guest: (token >> 32) as u32, host: (token & 0xffff_ffff) as u32 }
    }

    /// A packet to the guest.
    pub fn header(self, operation: u16) -> Header {
        Header {
            source_cid: HOST_CID,
            target_cid: GUEST_CID,
            source_port: self.host,
            target_port: self.guest,
            kind: STREAM,
            operation,
            ..Header::default()
        }
    }
}

//! The streams on which a guest sends its changes. Each opens with one byte, and the host closes it when it is done.

pub const PORT: u32 = 3;
/// The subdirectory of the project's layer that is the layer of a git repository outside the project: tree 1.
pub const REPOSITORY_LAYER: &str = "git";
/// The answer to a request that went well. Any other is an error's text.
pub const SENT: &[u8] = b"sent";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// When the host writes a byte, the guest sends every tree, and then answers here.
    Offer,
    /// The guest is stopping, and needs time to get its last change sets ready.
    Busy,
    /// The last change sets could not be sent, and the error's text follows.
    Failed,
    /// The tree's change set follows, unless it is unchanged. The last one is sent after every call has ended.
    Tree { tree: u8, is_last: bool, is_unchanged: bool, has_renames: bool },
}

impl Opening {
    const OFFER: u8 = 0x10;
    const BUSY: u8 = 0x11;
    const FAILED: u8 = 0x12;

    pub fn to_byte(self) -> u8 {
        match self {
            Self::Offer => Self::OFFER,
            Self::Busy => Self::BUSY,
            Self::Failed => Self::FAILED,
            Self::Tree { tree, is_last, is_unchanged, has_renames } => {
                tree & 1 | u8::from(is_last) << 1 | u8::from(is_unchanged) << 2 | u8::from(has_renames) << 3
            }
        }
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        let bit = |number: u8| byte >> number & 1 == 1;
        match byte {
            Self::OFFER => Some(Self::Offer),
            Self::BUSY => Some(Self::Busy),
            Self::FAILED => Some(Self::Failed),
            ..Self::OFFER => {
                Some(Self::Tree { tree: byte & 1, is_last: bit(1), is_unchanged: bit(2), has_renames: bit(3) })
            }
            _ => None,
        }
    }
}

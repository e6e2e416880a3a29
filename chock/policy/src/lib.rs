//! Parses, validates, merges and explains a Chock policy. Nothing here makes a system call.
//!
//! One table, [`KEYS`], defines every option. A flag and the `chock.toml` key of the same name go through the same
//! parser into a [`Layer`], and [`Settings::merge`] turns layers into the one [`Settings`] that a sandbox runs under.

mod approver;
pub mod credentials;
mod error;
mod explain;
mod file;
pub mod import;
mod inert;
mod keys;
mod layer;
mod merge;
pub mod network;
mod origin;
pub mod plan;
mod quantity;
pub mod reference;
mod schema;
mod setting;
mod settings;
pub mod text;
pub mod user;
mod value;

pub use approver::Approver;
pub use error::{BadValue, Error};
pub use explain::shown;
pub use file::{FORMAT_VERSION, MAX_FILE_BYTES};
pub use keys::{KEYS, Key, Shape};
pub use layer::{Context, Entry, Layer};
pub use merge::Sources;
pub use origin::Origin;
pub use quantity::{Cpus, Size, Timeout};
pub use reference::Reference;
pub use schema::schema;
pub use setting::Setting;
pub use settings::{HostSize, Limit, Settings};
pub use user::User;
pub use value::{ApproveFor, Boot, Driver, Name, Pattern, Processes, Trace, Variable, Workspace};

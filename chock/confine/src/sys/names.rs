//! The C library's name services, in an executable that is linked statically.

use std::ffi::{c_char, c_int};
use std::io;

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Whether this executable has the C library in it, and so was started with no loader.
pub fn is_static() -> bool {
    // SAFETY: this only reads what the kernel gave the process at its start.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

/// Keeps a static executable from loading the host's name service modules. They are made for the host's own C library,
/// and can crash in any other. It must come before the first thread.
pub fn use_built_in_name_services() -> io::Result<()> {
    if !is_static() {
        return Ok(());
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        // SAFETY: both are C strings that last for ever, and no other thread is in a lookup.
        super::checked(unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) }.into())?;
    }
    Ok(())
}

//! Taking over before `main`, where the executable was started to play one of Chock's parts.
//!
//! Whatever program holds this library is also the spawner, a guest's init and the `chock` inside a call. Its own `main`
//! may start threads or be a test harness, so it cannot be counted on to hand over.

use crate::spawner::{self, Role};
use crate::{connect, driver, files, images, workspace};

#[used]
#[expect(unsafe_code, reason = "the loader calls the functions in this section before `main`")]
// SAFETY: the section holds pointers to C functions, and the standard library has read the arguments by the time that
// entries without a priority run.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = take_over;

/// All that the spawner can fork.
pub fn roles() -> Vec<Role> {
    [driver::ROLES, &[images::UNPACKER, workspace::COPIER, workspace::EXPORTER, files::REMOVER]].concat()
}

extern "C" fn take_over() {
    // Whoever starts a set-id program chooses its arguments, and must not get a spawner with its owner's rights.
    if rustix::process::getuid() != rustix::process::geteuid()
        || rustix::process::getgid() != rustix::process::getegid()
    {
        return;
    }
    if std::env::args_os().eq([std::ffi::OsString::from(spawner::PROGRAM_NAME)]) {
        std::process::exit(spawner::serve_on_standard_output(&roles()).is_err().into());
    }
    if chock_guest::init::is_this_process() && std::env::var_os(chock_guest::init::BEFORE_MAIN).is_some() {
        chock_guest::init::run();
    }
    connect::take_over_inside();
}

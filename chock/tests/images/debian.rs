//! From a real registry to the best of twenty attempts, as an ordinary user.
//!
//! The case exists only when `CHOCK_TEST_DEBIAN` names the directory that `cargo xtask test debian` makes.

use chock_testkit::Case;

use crate::common::image::NEEDS;
use crate::common::{Rig, on};

pub fn cases() -> Vec<Vec<Case>> {
    let Ok(debian) = std::env::var("CHOCK_TEST_DEBIAN") else { return Vec::new() };
    let debian: &str = debian.leak();
    vec![on(&[Rig::User], "debian::the_best_of_twenty_attempts_is_applied", NEEDS, move |scene| {
        let registry = crate::registries::start_real()?;
        scene.in_repository(&format!("debian='{debian}'\n{registry}{}", include_str!("debian.sh")))
    })]
}

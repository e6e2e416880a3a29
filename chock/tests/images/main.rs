//! Images as a sandbox's root, and the users in one.

#[path = "../common/mod.rs"]
mod common;
mod debian;
mod hostile;
mod layers;
mod mock;
mod registries;
mod users;

fn main() -> std::process::ExitCode {
    let cases = [debian::cases(), hostile::cases(), layers::cases(), registries::cases(), users::cases()];
    common::image::run(cases.into_iter().flatten())
}

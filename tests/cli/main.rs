//! The `leveret` binary, run as its users run it.

mod admin;
#[path = "../tls/authority.rs"]
mod authority;
#[cfg(all(feature = "cluster", target_os = "linux"))]
mod cluster;
mod consuming;
mod definitions;
mod deploy;
#[cfg(target_os = "linux")]
mod memory;
mod messages;
mod moving;
mod process;
mod publishing;
mod search;
mod serving;
mod settings;
mod shovels;
mod store;
mod tls;
mod urls;
mod users;

//! The `leveret` binary, run as its users run it.

#[path = "../tls/authority.rs"]
mod authority;
mod definitions;
mod deploy;
#[cfg(target_os = "linux")]
mod memory;
mod messages;
mod process;
mod serving;
mod settings;
mod store;
mod tls;
mod users;

//! The real [`Machine`], and how a link to the peers' port begins.
//!
//! The caller first sends [`PREAMBLE`], its version of the protocol and the link's [`Purpose`], in the clear, and is
//! sent the same back. That tells a stranger from a node, and lets the other end pick a thread before TLS begins.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::tls::Keys;
use crate::cluster::machine::{Machine, Stream};
use crate::error::Error;
use crate::store::{self, Disk, Opened, Store};

const PREAMBLE: &[u8; 14] = b"leveret peers ";
/// Nodes of different versions refuse each other. So a release that changes the protocol must still speak the last one.
const VERSION: u8 = 1;
/// TLS would read a few kilobytes at a time.
pub(super) const READ_BYTES: usize = 256 << 10;
/// After this much quiet, and again between probes, the system asks whether the other end is still there.
const KEEPALIVE: Duration = Duration::from_secs(5);

/// What a link is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Raft = b'r' as isize,
    Relay = b'c' as isize,
}

pub(in crate::cluster) struct Os {
    disk: Arc<dyn Disk>,
    /// `None` for a tool that only works on the folder.
    keys: Option<Keys>,
}

impl Os {
    pub(super) fn new(disk: Arc<dyn Disk>, keys: Keys) -> Os {
        Os { disk, keys: Some(keys) }
    }

    /// A machine with no network.
    pub(in crate::cluster) fn offline(disk: Arc<dyn Disk>) -> Os {
        Os { disk, keys: None }
    }

    pub(super) fn keys(&self) -> io::Result<&Keys> {
        self.keys.as_ref().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }

    /// Connects, and exchanges preambles.
    pub(super) async fn connect(&self, address: &str, purpose: Purpose) -> io::Result<TcpStream> {
        let mut socket = TcpStream::connect(address).await?;
        tune(&socket)?;
        socket.write_all(&preamble(purpose as u8)).await?;
        read_preamble(&mut socket).await?.map(|_| socket)
    }
}

fn preamble(purpose: u8) -> Vec<u8> {
    [&PREAMBLE[..], &[VERSION, purpose]].concat()
}

/// The inner error is for a node of another version.
async fn read_preamble(socket: &mut TcpStream) -> io::Result<io::Result<u8>> {
    let unusable = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let mut bytes = [0; PREAMBLE.len() + 2];
    // The first few tell a stranger, who may send no more.
    for part in [0..4, 4..bytes.len()] {
        socket.read_exact(&mut bytes[part.clone()]).await?;
        if !PREAMBLE.starts_with(&bytes[..part.end.min(PREAMBLE.len())]) {
            return Err(unusable("it does not speak the protocol of Leveret's peers' port".into()));
        }
    }
    Ok(match bytes[PREAMBLE.len()..] {
        [VERSION, purpose] => Ok(purpose),
        _ => Err(unusable(format!(
            "it speaks version {} of the protocol, and this node {VERSION}",
            bytes[PREAMBLE.len()]
        ))),
    })
}

/// Answers the preamble of a socket that has been accepted.
pub(super) async fn greet(socket: &mut TcpStream) -> io::Result<Purpose> {
    tune(socket)?;
    let purpose = read_preamble(socket).await?;
    socket.write_all(&preamble(*purpose.as_ref().unwrap_or(&0))).await?;
    let purpose = purpose?;
    let known = [Purpose::Raft, Purpose::Relay].into_iter().find(|known| *known as u8 == purpose);
    known.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it wants a link of an unknown kind"))
}

/// Keepalive ends a link whose other end has vanished, which a partition leaves behind.
pub(super) fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, KEEPALIVE)?;
    Ok(sockopt::set_tcp_keepintvl(socket, KEEPALIVE)?)
}

impl Machine for Os {
    fn disk(&self) -> Arc<dyn Disk> {
        Arc::clone(&self.disk)
    }

    fn open_store(&self, disk: Arc<dyn Disk>, options: store::Options) -> Result<(Store, Opened), Error> {
        Store::open_on(disk, options)
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(job);
    }

    fn dial<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let socket =
                BufReader::with_capacity(READ_BYTES / 16, self.connect(address, Purpose::Raft).await?);
            Ok(Box::new(self.keys()?.connect(socket).await?) as Box<dyn Stream>)
        })
    }

    fn random(&self) -> u64 {
        getrandom::u64().unwrap_or_else(|_| ahash::RandomState::new().hash_one(std::time::SystemTime::now()))
    }
}

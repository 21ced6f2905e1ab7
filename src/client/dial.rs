//! Reaches the broker that a URL names: its addresses in turn, and then TLS if the URL asks for it.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::transport::{Cancellation, Transport, wait_for};
use super::url::Url;
use crate::error::{Error, ErrorKind};

/// `cancellation` ends every wait but the one for the system to look up the host's name.
pub(crate) fn dial(url: &Url, cancellation: Option<&Cancellation>) -> Result<Box<dyn Transport>, Error> {
    match &url.options.tls {
        None => Ok(Box::new(connect(url, cancellation)?)),
        #[cfg(feature = "tls")]
        Some(tls) => Ok(Box::new(tls.secure(connect(url, cancellation)?, url, cancellation)?)),
        #[cfg(not(feature = "tls"))]
        Some(_) => Err(Error::new(ErrorKind::Unsupported, "amqps:// needs Leveret's `tls` feature")),
    }
}

fn connect(url: &Url, cancellation: Option<&Cancellation>) -> Result<TcpStream, Error> {
    let failed = |cause: io::Error, advice: &str| {
        Error::new(ErrorKind::Io, format!("cannot connect to {url}: {cause}; {advice}"))
    };
    let addresses = (url.host.as_str(), url.port)
        .to_socket_addrs()
        .map_err(|cause| failed(cause, "check the host's name"))?;
    let mut last: io::Error = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        let deadline = url.options.connect_timeout.map(|timeout| Instant::now() + timeout);
        match connect_to(address, deadline, cancellation)? {
            Ok(stream) => return Ok(stream),
            Err(cause) => last = cause,
        }
    }
    let is_out_of_files = Errno::from_io_error(&last) == Some(Errno::MFILE);
    Err(failed(last, if is_out_of_files { "raise `ulimit -n`" } else { "check that a broker listens there" }))
}

/// After the inner error another address may be tried.
fn connect_to(
    address: SocketAddr,
    deadline: Option<Instant>,
    cancellation: Option<&Cancellation>,
) -> Result<io::Result<TcpStream>, Error> {
    let stream = match mio::net::TcpStream::connect(address) {
        Ok(stream) => TcpStream::from(stream),
        Err(cause) => return Ok(Err(cause)),
    };
    if !wait_for(Some((stream.as_fd(), PollFlags::OUT)), deadline, cancellation)? {
        return Ok(Err(io::ErrorKind::TimedOut.into()));
    }
    Ok(match stream.take_error() {
        Ok(None) => stream.set_nodelay(true).map(|()| stream),
        Ok(Some(cause)) | Err(cause) => Err(cause),
    })
}

//! Stands in for TLS when the feature is off. Nothing here has a value, so no branch to it is compiled.

use std::io;

use mio::net::TcpStream;

use crate::session::TlsFacts;

pub const MIN_READ_BYTES: usize = 1;

#[derive(Clone, Debug)]
pub enum Tls {}

pub enum Session {}

pub fn explained(cause: &io::Error) -> String {
    cause.to_string()
}

impl Tls {
    pub(crate) fn expires_at(&self) -> std::time::SystemTime {
        match *self {}
    }

    pub(super) fn accept(&self) -> io::Result<Session> {
        match *self {}
    }
}

impl Session {
    pub fn read(&mut self, _: &mut TcpStream, _: &mut [u8]) -> io::Result<(usize, bool)> {
        match *self {}
    }

    pub fn write(&mut self, _: &mut TcpStream, _: &[u8]) -> io::Result<usize> {
        match *self {}
    }

    pub fn finish(&mut self, _: &mut TcpStream) {
        match *self {}
    }

    pub fn has_unsent(&self) -> bool {
        match *self {}
    }

    pub fn is_key_nearly_exhausted(&self) -> bool {
        match *self {}
    }

    pub fn take_facts(&mut self) -> Option<TlsFacts> {
        match *self {}
    }
}

//! An HTTP client that sends exactly the headers that it is given.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value as Json;

#[derive(Clone)]
pub struct Http {
    pub addr: SocketAddr,
    headers: BTreeMap<&'static str, String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    head: String,
    pub text: String,
}

impl Http {
    pub fn at(addr: SocketAddr) -> Http {
        Http { addr, headers: [("host", addr.to_string()), ("connection", "close".into())].into() }
    }

    pub fn with(&self, name: &'static str, value: &str) -> Http {
        let mut client = self.clone();
        client.headers.insert(name, value.into());
        client
    }

    pub fn login(&self, user: &str, password: &str) -> Http {
        self.with("authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
    }

    /// Trades the password for a token, as the console does.
    pub fn session(&self) -> Http {
        let answer = self.send("POST", "/api/session", b"").ok();
        self.with("authorization", &format!("Bearer {}", answer["token"].as_str().unwrap()))
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, b"")
    }

    pub fn delete(&self, path: &str) -> Answer {
        self.send("DELETE", path, b"")
    }

    pub fn put(&self, path: &str, body: Json) -> Answer {
        self.send("PUT", path, body.to_string().as_bytes())
    }

    pub fn post(&self, path: &str, body: Json) -> Answer {
        self.send("POST", path, body.to_string().as_bytes())
    }

    pub fn send(&self, method: &str, path: &str, body: &[u8]) -> Answer {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{method} {path} HTTP/1.1\r\n{headers}content-length: {}\r\n\r\n", body.len());
        let mut socket = TcpStream::connect(self.addr).unwrap();
        socket.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        let mut all = Vec::new();
        socket.read_to_end(&mut all).unwrap();
        let (head, body) = all.split_at(all.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8(head.into()).unwrap();
        let body = if head.contains("transfer-encoding: chunked") { joined(body) } else { body.into() };
        Answer { status: head[9..12].parse().unwrap(), head, text: String::from_utf8(body).unwrap() }
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The body of a success, or null if it has none.
    #[track_caller]
    pub fn ok(&self) -> Json {
        assert!((200..300).contains(&self.status), "{} {}", self.status, self.text);
        if self.text.is_empty() { Json::Null } else { serde_json::from_str(&self.text).unwrap() }
    }

    #[track_caller]
    pub fn fails(&self, status: u16, words: &str) {
        assert!(self.status == status && self.text.contains(words), "{} {}", self.status, self.text);
    }
}

/// The data of a body that was sent in chunks. It panics unless the last chunk is there.
fn joined(mut rest: &[u8]) -> Vec<u8> {
    let mut data = Vec::new();
    loop {
        let (size, after) = rest.split_at(rest.iter().position(|byte| *byte == b'\r').unwrap());
        match usize::from_str_radix(str::from_utf8(size).unwrap(), 16).unwrap() {
            0 => return data,
            size => {
                data.extend(&after[2..2 + size]);
                rest = &after[size + 4..];
            }
        }
    }
}

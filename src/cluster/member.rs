//! A node's name and address, as `--peers` and the membership list them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The most nodes in one cluster.
pub const MAX_MEMBERS: usize = 9;
const MAX_NAME_BYTES: usize = 63;
const MAX_HOST_BYTES: usize = 253;

/// A place in a cluster. A name is not an id: a node that loses its disk comes back under the same name, and a new id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Letters, digits, `-`, `_` and `.`.
    pub name: String,
    /// `HOST:PORT`, where it listens for the others. The host is looked up at each try.
    pub address: String,
}

impl Member {
    /// Checks both parts.
    pub fn new(name: &str, address: &str) -> Result<Member, Error> {
        let is_word = |text: &str, most: usize, others: &str| {
            (1..=most).contains(&text.len())
                && text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it))
        };
        if !is_word(name, MAX_NAME_BYTES, "-_.") || name.starts_with('.') {
            return Err(Error::invalid(format!(
                "{name:?} is not a node's name: use up to {MAX_NAME_BYTES} letters, digits, '-', '_' and '.'"
            )));
        }
        let is_host = |host: &str| {
            is_word(host, MAX_HOST_BYTES, "-_.")
                || host.starts_with('[') && host.ends_with(']') && is_word(host, MAX_HOST_BYTES, "[]:.%")
        };
        match address.rsplit_once(':') {
            Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0) => {
                Ok(Member { name: name.into(), address: address.to_ascii_lowercase() })
            }
            _ => {
                Err(Error::invalid(format!("the address of node {name} must be HOST:PORT, not {address:?}")))
            }
        }
    }

    /// Reads `NAME=HOST:PORT,...`.
    pub fn parse_list(text: &str) -> Result<Vec<Member>, Error> {
        let parts = text.split([',', '\n']).filter(|part| !part.trim().is_empty());
        let members: Vec<Member> = parts.map(str::parse).collect::<Result<_, _>>()?;
        if !(1..=MAX_MEMBERS).contains(&members.len()) {
            return Err(Error::invalid(format!(
                "a cluster has 1 to {MAX_MEMBERS} nodes, not {}",
                members.len()
            )));
        }
        for (at, member) in members.iter().enumerate() {
            members[..at].iter().try_for_each(|earlier| member.check_differs_from(earlier))?;
        }
        Ok(members)
    }

    pub(super) fn check_differs_from(&self, other: &Member) -> Result<(), Error> {
        match (self.name == other.name, self.address == other.address) {
            (true, _) => Err(Error::invalid(format!("{other} and {self} have one name"))),
            (_, true) => Err(Error::invalid(format!("{other} and {self} have one address"))),
            _ => Ok(()),
        }
    }
}

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Member, Error> {
        let (name, address) = (text.split_once('=')).ok_or_else(|| {
            Error::invalid(format!("a node is given as NAME=HOST:PORT, not {:?}", text.trim()))
        })?;
        Member::new(name.trim(), address.trim())
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_be_typed_loosely_but_not_ambiguously() {
        let clean = Member::parse_list("a=one:1,b=[::1]:2").unwrap();
        assert_eq!(Member::parse_list(" a = ONE:1 ,\r\n b=[::1]:2,\n").unwrap(), clean);
        for (text, cause) in [
            ("a=one:1,a=two:1", "one name"),
            ("a=one:1,b=one:1", "one address"),
            ("one:1", "NAME=HOST:PORT"),
            ("a=one", "HOST:PORT"),
            ("a=::1:2", "HOST:PORT"),
            ("a b=one:1", "not a node's name"),
            (",", "not 0"),
        ] {
            assert!(Member::parse_list(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}

//! What one user may do: in one virtual host, and through the management API.

use std::fmt;

use crate::engine::Pattern;
use crate::engine::allowance::{Claim, DECLARATIONS};
use crate::error::Error;

/// The memory of a permission without its patterns, the store's copy included.
const PERMISSION_BYTES: usize = 1024;

/// A kind of operation on a queue or exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// Declaring and deleting it.
    Configure,
    /// Sending messages to it, or binding something to it.
    Write,
    /// Taking messages from it, or binding it to something.
    Read,
}

/// A user's rights in one virtual host: for each [`Right`], a pattern of the names that it covers.
#[derive(Debug)]
pub struct Permission {
    patterns: [Pattern; 3],
    claim: Claim,
}

/// What a user's tags allow in the management API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// To see the user's own virtual hosts and connections, and to do what the permissions allow.
    Management,
    /// Also to set policies in those virtual hosts.
    Policymaker,
    /// Also to see every virtual host and connection, the node and the metrics.
    Monitoring,
    /// All of that, and to manage users, virtual hosts and others' connections.
    Administrator,
}

impl Role {
    /// The tags that grant this role.
    pub(super) fn tags(self) -> &'static [&'static str] {
        match self {
            Role::Management => &["management", "policymaker", "monitoring", "administrator"],
            Role::Policymaker => &["policymaker", "administrator"],
            Role::Monitoring => &["monitoring", "administrator"],
            Role::Administrator => &["administrator"],
        }
    }
}

impl Right {
    /// All three.
    pub const ALL: [Right; 3] = [Right::Configure, Right::Write, Right::Read];
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["configure", "write", "read"][*self as usize])
    }
}

impl Permission {
    /// Compiles one regular expression for each right. An empty one covers no name.
    pub fn new(configure: &str, write: &str, read: &str) -> Result<Permission, Error> {
        let compile = |text: &str, earlier: &[&Pattern]| match earlier.iter().find(|it| it.as_str() == text) {
            Some(same) => Ok(Pattern::clone(same)),
            None => Pattern::new(text),
        };
        let claim = DECLARATIONS.claim(PERMISSION_BYTES + 2 * (configure.len() + write.len() + read.len()));
        let configure = Pattern::new(configure)?;
        let write = compile(write, &[&configure])?;
        let read = compile(read, &[&configure, &write])?;
        Ok(Permission { patterns: [configure, write, read], claim })
    }

    /// At least the memory that it takes.
    pub fn weight(&self) -> usize {
        self.claim.bytes() + self.patterns.iter().map(Pattern::weight).sum::<usize>()
    }

    /// Every right to every name.
    pub fn all() -> Permission {
        Permission::new(".*", ".*", ".*").expect("the pattern is valid")
    }

    /// The expression for `right`, as it was given.
    pub fn pattern(&self, right: Right) -> &str {
        self.patterns[right as usize].as_str()
    }

    pub(super) fn allows(&self, right: Right, name: &str) -> Result<bool, Error> {
        Ok(!self.pattern(right).is_empty() && self.patterns[right as usize].matches(name)?)
    }
}

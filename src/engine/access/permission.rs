//! What one user may do: in one virtual host, and through the management API.

use std::fmt;

use crate::engine::Pattern;
use crate::error::Error;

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
#[derive(Clone, Debug)]
pub struct Permission([Pattern; 3]);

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
        Ok(Permission([Pattern::new(configure)?, Pattern::new(write)?, Pattern::new(read)?]))
    }

    /// Every right to every name.
    pub fn all() -> Permission {
        Permission::new(".*", ".*", ".*").expect("the pattern is valid")
    }

    /// The expression for `right`, as it was given.
    pub fn pattern(&self, right: Right) -> &str {
        self.0[right as usize].as_str()
    }

    pub(super) fn allows(&self, right: Right, name: &str) -> Result<bool, Error> {
        Ok(!self.pattern(right).is_empty() && self.0[right as usize].matches(name)?)
    }
}

//! The nodes that a URL lists, and the order and pace in which they are tried.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::amqp::extensions::LIBRARY;
use crate::client::{Url, Wire};
use crate::error::{Error, ErrorKind};

/// Unless the URL says otherwise. A node that has frozen is given up after two of them.
const HEARTBEAT_S: u16 = 5;
/// A node of a cluster may hold a login for 5 s while there is no leader.
const LOGIN_PATIENCE: Duration = Duration::from_secs(7);
/// The pause after a round in which no node was reached doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LAST_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Nodes {
    urls: Vec<Url>,
    /// The index of the node that was tried last.
    last: usize,
    /// Failures since the last pause.
    failures: usize,
    pause: Duration,
    not_before: Instant,
    connected_at: Instant,
}

/// Where a URL has its hosts and ports.
fn hosts_in(text: &str) -> Range<usize> {
    let start = text.rfind('@').map(|at| at + 1).or(text.find("://").map(|at| at + 3)).unwrap_or(0);
    start..text[start..].find(['/', '?']).map_or(text.len(), |length| start + length)
}

/// One URL for each of the hosts that `text` lists between commas.
fn split(text: &str) -> Vec<String> {
    let hosts = hosts_in(text);
    let (front, back) = (&text[..hosts.start], &text[hosts.end..]);
    text[hosts].split(',').map(|host| [front, host.trim(), back].concat()).collect()
}

impl Nodes {
    pub(super) fn parse(text: &str) -> Result<Nodes, Error> {
        let texts = split(text.trim());
        let parse = |text: &String| Url::parse(text, "Engine::connect");
        let mut urls = texts.iter().map(parse).collect::<Result<Vec<Url>, Error>>()?;
        if texts.len() > 1 && texts.iter().any(|it| hosts_in(it).is_empty()) {
            return Err(Error::invalid("the URL of Engine::connect has an empty place in its list of nodes"));
        }
        urls.iter_mut().for_each(|url| _ = url.options.heartbeat_s.get_or_insert(HEARTBEAT_S));
        let (last, now) = (urls.len() - 1, Instant::now());
        Ok(Nodes { urls, last, failures: 0, pause: FIRST_PAUSE, not_before: now, connected_at: now })
    }

    /// The list of hosts, and the virtual host.
    pub(super) fn names(&self) -> (String, Arc<str>) {
        (
            Vec::from_iter(self.urls.iter().map(Url::to_string)).join(","),
            self.urls[0].vhost_or_default().into(),
        )
    }

    /// Tries each node once. A refused login is final, as the others would say the same.
    pub(super) fn connect_to_any(&mut self) -> Result<[Wire; 2], Error> {
        let mut outcome = self.connect_to_next();
        for _ in 1..self.urls.len() {
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::AccessRefused) {
                outcome = self.connect_to_next();
            }
        }
        outcome
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        now >= self.not_before
    }

    pub(super) fn connect_to_next(&mut self) -> Result<[Wire; 2], Error> {
        self.last = (self.last + 1) % self.urls.len();
        let open = |purpose| Wire::open(&self.urls[self.last], purpose, &[LIBRARY], LOGIN_PATIENCE);
        let wires = open("library, publishing").and_then(|first| Ok([first, open("library")?]));
        match wires {
            Ok(_) => self.connected_at = Instant::now(),
            Err(_) => self.note_failure(),
        }
        wires
    }

    /// A connection that was lost at once counts as a failure, so that a broker which drops each one is not hammered.
    pub(super) fn note_loss(&mut self) {
        if self.connected_at.elapsed() < LAST_PAUSE {
            return self.note_failure();
        }
        (self.failures, self.pause) = (0, FIRST_PAUSE);
    }

    fn note_failure(&mut self) {
        self.failures += 1;
        if self.failures >= self.urls.len() {
            // At random, so that clients which lost their node together do not all come back together.
            self.not_before = Instant::now() + self.pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            (self.failures, self.pause) = (0, LAST_PAUSE.min(self.pause * 2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_of_a_list_gets_the_login_the_vhost_and_the_options() {
        assert_eq!(
            split("amqps://u:p,w@a:1, [::1]:2/v,w?heartbeat=1"),
            ["amqps://u:p,w@a:1/v,w?heartbeat=1", "amqps://u:p,w@[::1]:2/v,w?heartbeat=1"]
        );
        assert_eq!(split("amqp://a:1,b:2"), ["amqp://a:1", "amqp://b:2"]);
        assert!(Nodes::parse("amqp://a:1,").is_err());
    }
}

//! Stands in for `node` when the feature `cluster` is off.

use std::path::Path;

use super::settings::Settings;
use super::signals::Signals;
use super::sources::Sources;
use crate::error::Error;
use crate::server::Listener;

pub(super) enum NodeSettings {}

impl NodeSettings {
    pub(super) fn read(sources: &Sources, _: Option<&Path>) -> Result<Option<NodeSettings>, Error> {
        match ["peers", "node", "peer_listen"].into_iter().find_map(|name| sources.get(name)) {
            Some(given) => Err(Error::invalid(format!(
                "{given} needs a Leveret that is built with the feature `cluster`"
            ))),
            None => Ok(None),
        }
    }

    pub(super) fn run(self, _: Settings, _: Signals, _: [Vec<Listener>; 2]) -> Result<(), Error> {
        match self {}
    }
}

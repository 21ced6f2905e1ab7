//! Puts back what the store has of a virtual host. This checks no limit, and records nothing that the store has
//! already.

use std::sync::Arc;

use super::Vhost;
use crate::dispatch::Queue;
use crate::engine::record::{self, Entries, Record};
use crate::engine::topology::bindings::Inbound;
use crate::engine::topology::exchange::{Destination, Exchange, ExchangeSpec};
use crate::engine::topology::policies::{self, Tier};
use crate::engine::topology::queue::QueueSpec;
use crate::engine::topology::queue_type::QueueType;
use crate::engine::unique_name;
use crate::error::Error;
use crate::message::Table;

impl Vhost {
    pub(in crate::engine) fn restore_policies(&self, entries: &Entries) -> Result<(), Error> {
        Tier::ALL
            .into_iter()
            .try_for_each(|tier| policies::restore(tier, entries).map(|all| self.install_policies(tier, all)))
    }

    /// Returns `None` if a newer queue has the name.
    pub(in crate::engine) fn restore_queue(
        &self,
        id: u64,
        stored: &Record,
    ) -> Result<Option<Arc<Queue>>, Error> {
        let name = stored.text("name")?;
        if self.find_queue(name).is_ok() {
            return Ok(None);
        }
        let (spec, kind) = (QueueSpec::restore(stored)?, QueueType::restore(stored)?);
        let declared = self.new_queue(id, name, spec, None, kind).map_err(record::damaged)?;
        self.edit(|editor| editor.list_queue(&declared));
        Ok(Some(Arc::clone(&declared.queue)))
    }

    /// Makes a queue around stored messages whose own definition is lost. Unless it `is_stream`, it has a band for
    /// any priority.
    pub(in crate::engine) fn adopt_messages(&self, id: u64, is_stream: bool) -> Result<Arc<Queue>, Error> {
        let (kind, arguments) = match is_stream {
            true => (QueueType::Stream, Table::new()),
            false => (QueueType::Classic, Table::new().with("x-max-priority", 255)),
        };
        let spec = QueueSpec { durable: Some(true), arguments, ..QueueSpec::default() };
        let declared = self.new_queue(id, &unique_name("salvaged-"), spec, None, kind)?;
        self.journal.record(vec![declared.record(&self.name)]);
        self.edit(|editor| editor.list_queue(&declared));
        Ok(Arc::clone(&declared.queue))
    }

    /// Returns `None` if a newer exchange has the name.
    pub(in crate::engine) fn restore_exchange(
        &self,
        id: u64,
        stored: &Record,
    ) -> Result<Option<Arc<Exchange>>, Error> {
        let name = stored.text("name")?;
        if self.exchange(name).is_ok() {
            return Ok(None);
        }
        let exchange =
            self.new_exchange(id, name, ExchangeSpec::restore(stored)?).map_err(record::damaged)?;
        self.edit(|_| self.directory.insert_exchange(&exchange));
        Ok(Some(exchange))
    }

    pub(in crate::engine) fn restore_binding(&self, to: &Destination, stored: &Record) -> Result<(), Error> {
        // Only a salvaged store can lack the source.
        let Ok(source) = self.exchange(stored.text("source")?) else { return Ok(()) };
        let inbound = Inbound::new(&source.name, stored.text("key")?, &stored.table("arguments")?);
        self.edit(|editor| editor.insert_binding(&source, to.clone(), inbound, None)).map_err(record::damaged)
    }
}

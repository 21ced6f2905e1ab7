//! The embedded server, as clients see it: through lapin, and frame by frame through a raw client.

mod alarms;
mod client;
mod confirms;
mod connection;
mod consumers;
mod examples;
mod heartbeats;
mod lifetimes;
mod limits;
mod memory;
mod real_client;
mod rights;
mod routing;
mod storage;
mod streams;
mod topology;
mod transactions;

use std::sync::Arc;

use leveret::internals::engine::{Owner, Settings, handle_of};
use leveret::internals::store::{FakeDisk, Store};
use leveret::{Counts, Engine, ManualClock, Server, ServerBuilder, Table, Value};

use client::{Client, Login};

/// An engine and its server. Two loops, so that neighbouring connections are on different threads.
struct Broker {
    server: Server,
    engine: Engine,
}

impl Broker {
    fn new() -> Broker {
        Broker::around(Engine::in_memory())
    }

    fn around(engine: Engine) -> Broker {
        Broker::with(engine, |server| server)
    }

    fn with(engine: Engine, options: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Broker {
        Broker { server: options(Server::builder(&engine).threads(2)).bind("127.0.0.1:0").unwrap(), engine }
    }

    fn with_clock(clock: &ManualClock) -> Broker {
        Broker::around(Engine::builder().clock(clock).in_memory().unwrap())
    }

    fn with_memory(bytes: u64) -> Broker {
        Broker::around(Engine::builder().memory_limit(bytes).in_memory().unwrap())
    }

    fn on(disk: &FakeDisk) -> Broker {
        let open = |options| Store::open_on(Arc::new(disk.clone()), options).map(Some);
        Broker::around(handle_of(Owner::start(Settings::default(), open).unwrap()))
    }

    /// A connection with channel 1 open.
    fn client(&self) -> Client {
        self.client_as(&Login::default())
    }

    fn client_as(&self, login: &Login) -> Client {
        Client::open(self.server.local_addr(), login)
    }

    /// A connection that has sent nothing.
    fn socket(&self) -> Client {
        Client::connect(self.server.local_addr())
    }

    fn counts(&self, queue: &str) -> Counts {
        self.engine.find_queue(queue).unwrap().counts().unwrap()
    }
}

fn disk() -> FakeDisk {
    FakeDisk::new(1, 16 << 20)
}

fn one(name: &str, value: impl Into<Value>) -> Table {
    Table::new().with(name, value)
}

/// Arguments that send dead letters to the queue called `queue`.
fn dying_into(queue: &str) -> Table {
    one("x-dead-letter-exchange", "").with("x-dead-letter-routing-key", queue)
}

//! Faults that some seed has found, each as its shortest story. A seed tells another once the code changes.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use leveret::Message;
use leveret::internals::engine::{Arrival, Manual, Outcome, QueueSpec, Transaction, block_on};
use leveret::internals::store::FakeDisk;

use crate::broker::Broker;

#[test]
fn a_commit_that_acks_from_a_deleted_queue_waits_for_the_delete_to_be_on_disk() {
    let mut broker =
        Broker::start(&FakeDisk::new(0, 64 << 20), &Arc::new(Manual::default()), 1 << 30).unwrap();
    let (vhost, cx) = (broker.engine.vhosts.get("/").unwrap(), &mut Context::from_waker(Waker::noop()));
    assert!(pin!(vhost.declare_queue("q", QueueSpec::default(), None)).poll(cx).is_pending());
    let queue = vhost.find_queue("q").unwrap().queue.clone();
    let message = Message::builder("held").persistent(true).build().unwrap();
    queue.publish([(0, message)].into_iter(), Arrival::default(), None);
    broker.step_store(Duration::ZERO);
    let (entry, acker) = block_on(queue.get(false)).unwrap().unwrap().open();
    assert!(pin!(vhost.delete_queue("q", None, false, false)).poll(cx).is_pending());

    let mut transaction = Transaction::new(&broker.engine.services, Arrival::default());
    transaction.settle(&acker, entry, Outcome::Ack);
    let mut commit = pin!(transaction.commit());

    assert!(commit.as_mut().poll(cx).is_pending());
    broker.step_store(Duration::ZERO);
    assert!(matches!(commit.poll(cx), Poll::Ready(Ok(()))));
    assert!(broker.stop());
}

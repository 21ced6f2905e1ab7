//! A remote engine whose broker is lost, slow, full or short of memory.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::{join, join_all};
use leveret::{ExchangeKind, Offset, Server};

use crate::remote::{Relay, serve};
use crate::*;

/// An engine, and the same as it is reached through a relay.
struct Broker {
    remote: Engine,
    relay: Relay,
    _server: Server,
    local: Engine,
}

impl Broker {
    fn new() -> Broker {
        Broker::of(Engine::in_memory(), "")
    }

    fn of(local: Engine, options: &str) -> Broker {
        let server = serve(&local, "127.0.0.1:0");
        let relay = Relay::to(&server);
        let remote = Engine::connect(&format!("amqp://{}/%2F{options}", relay.address)).unwrap();
        Broker { remote, relay, _server: server, local }
    }

    fn await_ready(&self, queue: &str, count: u64) {
        let (queue, started) = (self.local.find_queue(queue).unwrap(), Instant::now());
        while queue.counts().unwrap().ready < count {
            assert!(started.elapsed() < PATIENCE);
            thread::sleep(MS);
        }
    }
}

#[test]
fn a_reader_of_a_stream_misses_and_repeats_nothing_across_a_reconnect() -> Test {
    let broker = Broker::new();
    let (log, nearby) = (broker.remote.stream("log").declare()?, broker.local.stream("log").declare()?);
    nearby.publish_batch(["0", "1"])?;
    let mut early = log.consumer().start_at(Offset::First).start()?;
    let mut idle = log.consumer().prefetch(0).start()?;
    next(&mut early).ack();

    let held = broker.relay.hold();
    broker.relay.cut();
    nearby.publish("2")?;
    drop(held);
    log.publish("3")?;

    assert_eq!([(); 3].map(|()| next(&mut early).offset()), [1, 2, 3].map(Some));
    assert_eq!([(); 2].map(|()| next(&mut idle).offset()), [2, 3].map(Some));
    Ok(())
}

#[test]
fn a_publish_whose_verdict_is_lost_is_sent_again_and_a_receipt_fails() -> Test {
    let broker = Broker::new();
    let jobs = broker.remote.queue("jobs").max_length(10).declare()?;
    let held = broker.relay.hold();
    let (receipt, mut published) = (jobs.publish_confirmed("once"), Box::pin(jobs.publish_async("again")));
    assert!((&mut published).now_or_never().is_none());
    broker.await_ready("jobs", 2);

    broker.relay.cut();
    drop(held);

    block_on(published)?;
    assert_eq!(kind(receipt.wait()), ErrorKind::Io);
    assert_eq!(drain(&jobs), ["once", "again", "again"]);
    Ok(())
}

#[test]
fn timeouts_and_a_shutdown_hold_while_no_node_can_be_reached() -> Test {
    let broker = Broker::new();
    let jobs = broker.remote.queue("jobs").declare()?;
    let held = broker.relay.hold();
    let in_flight = jobs.publish_confirmed("lost");
    broker.await_ready("jobs", 1);
    broker.relay.close();
    drop(held);
    assert_eq!(kind(in_flight.wait()), ErrorKind::Io);

    assert_eq!(jobs.publish_timeout("late", MS).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(kind(jobs.wait_until_empty(MS)), ErrorKind::TimedOut);
    block_on(jobs.worker().shutdown_on(async {}, PATIENCE).run(async |_, _| Ok::<(), Error>(())))
}

#[test]
fn at_the_memory_limit_nothing_waits_for_the_thread_that_could_end_it() -> Test {
    let broker = Broker::of(Engine::builder().memory_limit(1 << 20).in_memory()?, "");
    let (jobs, by_name) =
        (broker.remote.queue("jobs").max_length(1000).declare()?, broker.remote.find_exchange("")?);
    let body = vec![0; 64 << 10];

    let refusal = (0..1000).find_map(|_| jobs.publish(body.clone()).err());

    assert_eq!(refusal.unwrap().kind(), ErrorKind::ResourceLimit);
    assert_eq!(by_name.publish_timeout("jobs", "late", MS).unwrap_err().kind(), ErrorKind::TimedOut);
    let mut adding = broker.remote.transaction();
    adding.publish(&jobs, "more")?;
    assert_eq!(kind(adding.commit()), ErrorKind::ResourceLimit);
    let mut forwarding = broker.remote.transaction();
    forwarding.ack(fetch(&jobs))?;
    forwarding.publish(&jobs, "less")?;
    forwarding.commit()?;
    assert!(drain(&jobs).contains(&"less".into()));
    broker.remote.close()
}

#[test]
fn a_refused_commit_costs_no_attempt_and_leaves_its_consumer_the_rest() -> Test {
    let broker = Broker::new();
    let jobs = broker.remote.queue("jobs").delivery_limit(0).declare()?;
    let [full, gone] =
        ["full", "gone"].map(|name| broker.remote.queue(name).max_length(0).declare().unwrap());
    broker.local.find_queue("gone")?.delete()?;
    let mut worker = jobs.consumer().start()?;
    jobs.publish_batch(["kept", "tried"])?;
    let kept = next(&mut worker);

    for (queue, refusal) in [(&full, ErrorKind::QueueFull), (&gone, ErrorKind::Deleted)] {
        let (tried, mut transaction) = (next(&mut worker), broker.remote.transaction());
        assert_eq!(tried.body(), b"tried");
        transaction.ack(tried)?;
        transaction.publish(queue, "result")?;
        assert_eq!(kind(transaction.commit()), refusal);
    }

    kept.ack_confirmed()?;
    assert_eq!(next(&mut worker).body(), b"tried");
    Ok(())
}

#[test]
fn a_full_queue_behind_an_exchange_neither_floods_its_neighbour_nor_stops_other_publishers() -> Test {
    const COUNT: u64 = 15;
    let broker = Broker::new();
    let all = broker.remote.exchange("all", ExchangeKind::Fanout).declare()?;
    let [neighbour, other] = ["neighbour", "other"].map(|name| broker.remote.queue(name).declare().unwrap());
    let full = broker.remote.queue("full").max_length(1).declare()?;
    [&neighbour, &full].into_iter().try_for_each(|queue| all.bind(queue, ""))?;
    all.publish("", "first")?;
    other.publish("first")?;
    let held = broker.relay.hold();
    (0..COUNT).try_for_each(|_| all.publish("", vec![0; 1 << 20]).map(drop))?;
    drop(held);

    other.publish(vec![0; 2 << 20])?;
    thread::sleep(500 * MS);
    assert_eq!(neighbour.counts()?.ready, 1 + COUNT);

    broker.local.queue("full").declare_or_update()?;
    broker.remote.flush()?;
    assert_eq!((full.counts()?.ready, neighbour.counts()?.ready), (1 + COUNT, 1 + 2 * COUNT));
    Ok(())
}

#[test]
fn every_flush_that_waits_hears_of_a_loss_and_one_that_is_given_up_hides_none() -> Test {
    let broker = Broker::new();
    for is_given_up in [true, false] {
        let jobs = broker.remote.queue("jobs").declare()?;
        jobs.publish("first")?;
        broker.local.find_queue("jobs")?.delete()?;
        let held = broker.relay.hold();
        jobs.publish("lost")?;
        let mut flushes = Box::pin(join(broker.remote.flush_async(), broker.remote.flush_async()));
        assert!((&mut flushes).now_or_never().is_none());
        let flushes = Some(flushes).filter(|_| !is_given_up);
        drop(held);

        match flushes.map(block_on) {
            Some((one, other)) => assert_eq!([kind(one), kind(other)], [ErrorKind::Deleted; 2]),
            None => {
                broker.remote.queue("behind the verdict").declare()?;
                assert_eq!(kind(broker.remote.flush()), ErrorKind::Deleted);
            }
        }
    }
    broker.remote.close()
}

#[test]
fn what_would_not_fit_in_a_frame_never_costs_the_connection() -> Test {
    let broker = Broker::of(Engine::in_memory(), "?frame_max=8192");
    let (jobs, long) = (broker.remote.queue("jobs").declare()?, "x".repeat(9000));
    jobs.publish_batch(["kept", "rejected"])?;
    let kept = fetch(&jobs);

    let kinds = [
        kind(jobs.publish(Message::builder("job").header("long", &long).build()?)),
        kind(broker.remote.queue("other").argument("long", &long).declare()),
        kind(jobs.consumer().group(&long).start()),
        kind(jobs.find(&leveret::Filter::new().body_contains(&long), 1)),
    ];
    fetch(&jobs).reject_because(&long);

    assert_eq!(kinds, [ErrorKind::InvalidInput; 4]);
    kept.ack_confirmed()?;
    assert_eq!((jobs.totals()?.dropped, jobs.counts()?.ready), (1, 0));
    Ok(())
}

#[test]
fn more_requests_and_commits_at_once_than_there_are_channels_all_succeed() -> Test {
    let broker = Broker::of(Engine::in_memory(), "?channel_max=80");
    let echoes = broker.remote.queue("echoes").declare()?;
    let _server =
        broker.local.find_queue("echoes")?.consumer().auto_ack(true).spawn(|it| _ = it.reply("echo"))?;
    let commit = async |_| {
        let mut transaction = broker.remote.transaction();
        transaction.publish(&echoes, "job")?;
        transaction.commit_async().await
    };

    let held = broker.relay.hold();
    let requests = join_all((0..100).map(|_| echoes.request_async("call", PATIENCE)));
    let mut all = Box::pin(join(requests, join_all((0..100).map(commit))));
    assert!((&mut all).now_or_never().is_none());
    drop(held);

    let (replies, commits) = block_on(all);
    replies.into_iter().try_for_each(|reply| reply.map(drop))?;
    commits.into_iter().collect()
}

#[test]
fn a_reconnect_brings_back_no_queue_that_is_over() -> Test {
    let broker = Broker::new();
    let expiring = |name: &str| broker.remote.queue(name).expires(PATIENCE).declare();
    let (_wanted, seen_to_go) = (expiring("wanted")?, broker.remote.queue("seen to go").declare()?);
    drop((expiring("left to expire")?, broker.remote.queue("lasting").declare()?));
    broker.local.queues().iter().try_for_each(|queue| queue.delete().map(drop))?;
    assert_eq!(kind(seen_to_go.counts()), ErrorKind::Deleted);

    broker.relay.cut();
    broker.remote.find_exchange("amq.topic")?;

    assert_eq!(Vec::from_iter(broker.local.queues().iter().map(Queue::name)), ["lasting", "wanted"]);
    Ok(())
}

#[test]
fn an_auto_delete_queue_that_goes_at_any_step_of_a_reconnect_is_restored() -> Test {
    let (queue_declare, exchange_bind, queue_bind, basic_consume) = ((50, 10), (40, 30), (50, 20), (60, 20));
    for step in [queue_declare, exchange_bind, queue_bind, basic_consume] {
        let broker = Broker::new();
        let [outer, inner] = ["outer", "inner"].map(|name| {
            broker.remote.exchange(name, ExchangeKind::Fanout).auto_delete(true).declare().unwrap()
        });
        let news = broker.remote.queue("news").auto_delete(true).declare()?;
        outer.bind(&inner, "")?;
        inner.bind(&news, "")?;
        let mut reader = news.consumer().start()?;
        // It stands for the lost connection's consumer, whose end the broker notices late.
        let old = broker.local.find_queue("news")?;
        let (lingering, (sender, has_gone)) = (old.consumer().start()?, mpsc::channel());
        broker.relay.before(step, move || {
            drop(lingering);
            let started = Instant::now();
            while old.counts().is_ok() {
                assert!(started.elapsed() < PATIENCE);
                thread::sleep(MS);
            }
            sender.send(()).unwrap();
        });

        broker.relay.cut();
        has_gone.recv_timeout(PATIENCE).unwrap();
        outer.publish("", "routed")?;
        news.publish("direct")?;

        assert_eq!(bodies(&[next(&mut reader), next(&mut reader)]), ["routed", "direct"], "{step:?}");
    }
    Ok(())
}

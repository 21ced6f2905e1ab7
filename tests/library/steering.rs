//! Who goes next: fairness, several of a key, the rate limit, the latest value, a time of delivery and the pause.

use std::time::SystemTime;

use leveret::internals::engine::{block_on, owner_of};
use leveret::{ExchangeKind, Filter, Overflow, QueueBuilder};

use crate::*;

/// A folder whose engines leave all but the first few messages of a queue on disk.
pub struct Folder(tempfile::TempDir, pub ManualClock);

impl Folder {
    pub fn new() -> Folder {
        Folder(tempfile::tempdir().unwrap(), ManualClock::new())
    }

    pub fn open(&self) -> Engine {
        Engine::builder().clock(&self.1).open(self.0.path()).unwrap()
    }
}

/// A message of 1 KiB that starts with `index`. 9,000 of them are more than a queue keeps in memory.
pub fn large(index: u32, key: impl Into<leveret::Value>) -> Message {
    let body = [&index.to_le_bytes()[..], &[0; 1020]].concat();
    Message::builder(body).header("key", key).build().unwrap()
}

pub fn take_numbers(queue: &Queue, count: usize) -> Vec<u32> {
    let take = |delivery: Delivery| {
        let index = number(delivery.body());
        delivery.ack();
        index
    };
    std::iter::from_fn(|| queue.get().unwrap()).take(count).map(take).collect()
}

/// Does to a queue what a policy does.
fn set_fair_header(engine: &Engine, name: &str, header: Option<&str>) {
    let queue = owner_of(engine).vhosts.get("/").unwrap().find_queue(name).unwrap().queue.clone();
    let mut rules = (*queue.rules()).clone();
    rules.fair_header = header.map(String::from);
    block_on(queue.set_rules(rules)).unwrap();
}

#[test]
fn tenants_take_turns_and_those_without_the_header_are_one() -> Test {
    let jobs = Engine::in_memory().queue("jobs").fair_by_header("key").max_priority(1).declare()?;
    jobs.publish_batch(["a1", "a2", "a3", "b1", "b2"].map(keyed))?;
    jobs.publish_batch(["-1", "-2"])?;
    jobs.publish(Message::builder(keyed("a urgent")).priority(1).build()?)?;

    assert_eq!(drain(&jobs), ["a urgent", "a1", "b1", "-1", "a2", "b2", "-2", "a3"]);
    Ok(())
}

#[test]
fn a_tenant_whose_messages_keep_coming_back_gets_no_extra_turns() -> Test {
    let jobs = Engine::in_memory().queue("jobs").fair_by_header("key").declare()?;
    jobs.publish_batch(["a1", "a2", "b1", "b2"].map(keyed))?;

    fetch(&jobs).nack();

    assert_eq!(drain(&jobs), ["b1", "a1", "b2", "a2"]);
    Ok(())
}

#[test]
fn a_newcomer_passes_a_flood_on_disk_also_after_a_restart() -> Test {
    let folder = Folder::new();
    let jobs = folder.open().queue("jobs").fair_by_header("key").declare()?;
    jobs.publish_batch((0..12_000).map(|index| large(index, "flood")))?;
    jobs.publish_batch([large(20_000, "ann"), large(20_001, "ann")])?;
    assert_eq!(take_numbers(&jobs, 2), [0, 20_000]);
    drop(jobs);

    let jobs = folder.open().queue("jobs").fair_by_header("key").declare()?;

    assert_eq!(take_numbers(&jobs, 3), [1, 20_001, 2]);
    assert!(take_numbers(&jobs, usize::MAX).into_iter().eq(3..12_000));
    Ok(())
}

#[test]
fn fairness_can_be_turned_on_and_off_while_the_backlog_is_on_disk() -> Test {
    let folder = Folder::new();
    let engine = folder.open();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch(
        (0..12_000).map(|index| large(index, if index % 5000 == 4999 { "ann" } else { "flood" })),
    )?;

    set_fair_header(&engine, "jobs", Some("key"));
    assert_eq!(take_numbers(&jobs, 3), [0, 4999, 1]);
    let held = fetch(&jobs);
    assert_eq!(number(held.body()), 9999);
    set_fair_header(&engine, "jobs", None);

    assert!(take_numbers(&jobs, 11_000).into_iter().eq((2..11_004).filter(|index| index % 5000 != 4999)));
    assert_eq!(jobs.purge()?, 996);
    Ok(())
}

#[test]
fn several_of_a_key_start_in_order_and_hold_up_no_other_key() -> Test {
    let jobs = Engine::in_memory().queue("jobs").order_by_header("key").key_concurrency(2).declare()?;
    let mut worker = jobs.consumer().start()?;
    jobs.publish_batch(["a1", "a2", "a3", "a4", "b1"].map(keyed))?;
    let mut out = arrived(&mut worker);
    assert_eq!(bodies(&out), ["a1", "a2", "b1"]);
    assert_eq!(jobs.counts()?.behind_key, 2);

    out.remove(1).ack();

    assert_eq!(bodies(&arrived(&mut worker)), ["a3"]);
    Ok(())
}

#[test]
fn a_rate_is_met_and_never_passed_at_any_scale() -> Test {
    for (rate, burst, tick) in [(0.5, 1, SECOND / 2), (50.0, 5, 7 * MS), (50_000.0, 5000, MS)] {
        let (engine, clock) = clocked();
        let jobs = engine.queue("jobs").max_delivery_rate(rate).declare()?;
        let mut workers = [(); 40].map(|()| jobs.consumer().auto_ack(true).start().unwrap());
        jobs.publish_batch(vec!["job"; 2 * burst + 10_000])?;
        let mut delivered = 0;
        for ticks in 0..=100 {
            delivered += workers.iter_mut().map(|worker| arrived(worker).len()).sum::<usize>();
            // A fast queue is woken only once a millisecond.
            let most = burst + (rate * (tick * ticks).as_micros() as f64 / 1e6) as usize;
            assert!((most - (rate / 900.0) as usize..=most).contains(&delivered), "{delivered} of {most}");
            clock.advance(tick);
        }
    }
    Ok(())
}

#[test]
fn gets_and_redeliveries_count_against_the_rate_and_a_restart_grants_no_new_burst() -> Test {
    let folder = Folder::new();
    let declare = || folder.open().queue("jobs").max_delivery_rate(0.1).max_delivery_burst(2).declare();
    let jobs = declare()?;
    jobs.publish_batch(["a", "b"])?;
    fetch(&jobs).nack();
    assert_eq!(drain(&jobs), ["a"]);
    drop(jobs);

    let jobs = declare()?;
    assert!(jobs.get()?.is_none());
    folder.1.advance(10 * SECOND);
    assert_eq!(drain(&jobs), ["b"]);
    Ok(())
}

#[test]
fn the_latest_value_takes_the_place_of_the_ready_one_also_across_a_restart() -> Test {
    let folder = Folder::new();
    let declare = || folder.open().queue("prices").latest_by_header("key").max_length(3).declare();
    let prices = declare()?;
    prices.publish(keyed("a1"))?;
    let out = fetch(&prices);
    prices.publish_batch(["b1", "a2", "c1", "b2", "a3", "b3"].map(keyed))?;
    assert_eq!(kind(prices.publish(keyed("d1"))), ErrorKind::QueueFull);

    out.nack();
    assert_eq!(prices.counts()?.ready, 3);
    drop(prices);

    assert_eq!(drain(&declare()?), ["b3", "a3", "c1"]);
    Ok(())
}

#[test]
fn a_place_that_was_taken_is_forgotten_at_the_ack() -> Test {
    let engine = leveret::Engine::in_memory();
    let prices = engine.queue("prices").latest_by_header("key").declare()?;
    for _ in 0..10_000 {
        prices.publish_batch(["a1", "a2"].map(keyed))?;
        fetch(&prices).ack();
    }
    assert!(leveret::internals::engine::owner_of(&engine).services.meter.used() < 100_000);
    Ok(())
}

#[test]
fn the_latest_value_replaces_messages_that_are_on_disk() -> Test {
    let folder = Folder::new();
    let prices =
        folder.open().queue("prices").latest_by_header("key").overflow(Overflow::DropHead).declare()?;
    prices.publish_batch((0..10_000).map(|index| large(index, index)))?;

    prices.publish_batch((0..10_000).rev().step_by(2).map(|index| large(index + 10_000, index)))?;

    assert!(
        take_numbers(&prices, usize::MAX).into_iter().eq((0..10_000).map(|index| index + index % 2 * 10_000))
    );
    Ok(())
}

#[test]
fn a_time_of_delivery_holds_a_message_in_each_queue_of_any_exchange() -> Test {
    let (engine, clock) = clocked();
    let news = engine.exchange("news", ExchangeKind::Fanout).declare()?;
    let queues = ["a", "b"].map(|name| engine.queue(name).declare().unwrap());
    queues.iter().try_for_each(|queue| news.bind(queue, ""))?;
    let mut reader = queues[0].consumer().start()?;
    let at = |body: &str, time| Message::builder(body).deliver_at(time).build().unwrap();

    news.publish("", at("later", SystemTime::now() + 3600 * SECOND))?;
    news.publish("", at("overdue", SystemTime::UNIX_EPOCH))?;
    clock.advance(3500 * SECOND);

    let overdue = arrived(&mut reader);
    assert_eq!((bodies(&overdue), drain(&queues[1])), (vec!["overdue".into()], vec!["overdue".into()]));
    clock.advance(200 * SECOND);
    assert_eq!(
        (bodies(&arrived(&mut reader)), drain(&queues[1])),
        (vec!["later".into()], vec!["later".into()])
    );
    for bad in [leveret::Value::from("2030-01-01"), 1_900_000_000_000_000_i64.into(), f64::NAN.into()] {
        let refusal =
            news.publish("", Message::builder("").header("x-deliver-at", bad).build()?).unwrap_err();
        assert!(refusal.to_string().contains("'x-deliver-at'"), "{refusal}");
    }
    Ok(())
}

#[test]
fn a_pause_keeps_consumers_and_outlives_a_restart() -> Test {
    let folder = Folder::new();
    let jobs = folder.open().queue("jobs").declare()?;
    let mut worker = jobs.consumer().start()?;
    jobs.publish("sent")?;
    jobs.pause()?;
    jobs.publish("held")?;
    next(&mut worker).ack();
    assert!(worker.try_recv()?.is_none() && jobs.get()?.is_none());
    drop((worker, jobs));

    let jobs = folder.open().queue("jobs").declare()?;
    let mut worker = jobs.consumer().start()?;
    jobs.publish(Message::builder("transient").persistent(false).build()?)?;
    assert!(jobs.is_paused()? && worker.try_recv()?.is_none());
    jobs.resume()?;

    assert_eq!([next(&mut worker).body(), next(&mut worker).body()], [&b"held"[..], b"transient"]);
    Ok(())
}

#[test]
fn ages_follow_the_oldest_messages_and_outlive_a_restart() -> Test {
    let folder = Folder::new();
    let jobs = folder.open().queue("jobs").declare()?;
    assert_eq!((jobs.ages()?.oldest_ready, jobs.ages()?.oldest_unacked), (None, None));
    let mut worker = jobs.consumer().prefetch(2).start()?;
    for body in ["stuck", "flows", "flows too", "waits", "waits too"] {
        jobs.publish(body)?;
        folder.1.advance(10 * SECOND);
    }
    let stuck = next(&mut worker);
    next(&mut worker).ack();
    // Ages are sampled, so a timer that runs as the clock is moved can make one a microsecond older.
    let ms = |age: Option<std::time::Duration>| age.map(|age| age.as_millis());
    assert_eq!(
        (ms(jobs.ages()?.oldest_ready), ms(jobs.ages()?.oldest_unacked)),
        (Some(20_000), Some(50_000))
    );
    stuck.ack();
    drop((worker, jobs));

    folder.1.advance(100 * SECOND);
    let jobs = folder.open().queue("jobs").declare()?;

    assert_eq!(ms(jobs.ages()?.oldest_ready), Some(130_000));
    assert_eq!(jobs.remove(&Filter::new().older_than(115 * SECOND))?, 2);
    assert_eq!((ms(jobs.ages()?.oldest_ready), drain(&jobs)), (Some(110_000), vec!["waits too".into()]));
    Ok(())
}

#[test]
fn a_transient_backlog_and_its_deliveries_have_ages_too() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch(["a", "b"])?;
    clock.advance(7 * SECOND);
    let _worker = jobs.consumer().prefetch(1).start()?;
    clock.advance(3 * SECOND);

    assert_eq!(
        (jobs.ages()?.oldest_ready, jobs.ages()?.oldest_unacked),
        (Some(10 * SECOND), Some(3 * SECOND))
    );
    Ok(())
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    type Setting = fn(QueueBuilder) -> QueueBuilder;
    let settings: [(&str, Setting); 7] = [
        ("x-max-delivery-rate", |queue| queue.max_delivery_rate(0.0)),
        ("x-max-delivery-rate", |queue| queue.max_delivery_rate(f64::NAN)),
        ("x-max-delivery-rate", |queue| queue.max_delivery_rate(-0.5)),
        ("x-max-delivery-burst", |queue| queue.max_delivery_burst(0)),
        ("x-group-concurrency", |queue| queue.key_concurrency(0)),
        ("x-fair-header", |queue| queue.fair_by_header("")),
        ("x-latest-header", |queue| queue.argument("x-latest-header", 7)),
    ];
    for (name, setting) in settings {
        let refusal = setting(Engine::in_memory().queue("jobs")).declare().unwrap_err();
        assert!(refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains(name), "{refusal}");
    }
}

//! Finding, removing and redriving messages by condition.

use leveret::{ExchangeKind, Filter, MessageState, QueueBuilder, Retry};

use crate::steering::{Folder, large, take_numbers};
use crate::*;

const LONG: u32 = 11_000;

fn found_bodies(queue: &Queue, filter: Filter) -> Vec<String> {
    queue.find(&filter, 100).unwrap().messages.iter().map(|found| text(found.peeked.body())).collect()
}

#[test]
fn each_condition_picks_its_messages_and_all_must_hold() -> Test {
    let jobs = plain_queue();
    let first = Message::builder("first order")
        .message_id("m")
        .correlation_id("c")
        .message_type("t")
        .header("n", 7_u8);
    jobs.publish_batch([first.build()?, Message::builder("second order").header("n", "7").build()?])?;

    let all = Filter::new;
    for filter in
        [all().message_id("m"), all().correlation_id("c"), all().message_type("t"), all().header("n", 7_i64)]
    {
        assert_eq!(found_bodies(&jobs, filter), ["first order"]);
    }
    assert_eq!(found_bodies(&jobs, all().routing_key("jobs").body_contains("order")).len(), 2);
    assert_eq!(found_bodies(&jobs, all().body_contains("order").body_contains("sec")), ["second order"]);
    assert_eq!(jobs.find(&all().message_id("m").body_contains("sec"), 1)?.matched, 0);
    assert_eq!(kind(jobs.remove(&all().states([MessageState::Unacked]))), ErrorKind::InvalidInput);
    assert_eq!(drain(&jobs).len(), 2);
    Ok(())
}

#[test]
fn a_remove_reaches_any_depth_whatever_the_rules_and_outlives_a_restart() -> Test {
    let kinds: [fn(QueueBuilder) -> QueueBuilder; 3] =
        [|queue| queue, |queue| queue.fair_by_header("key"), |queue| queue.order_by_header("key")];
    for kind in kinds {
        let folder = Folder::new();
        let jobs = kind(folder.open().queue("jobs")).declare()?;
        jobs.publish_batch((0..LONG).map(|index| large(index, index % 2)))?;
        let (mut worker, odd) = (jobs.consumer().prefetch(1).start()?, Filter::new().header("key", 1));
        let held = next(&mut worker);

        let found = jobs.find(&odd, 3)?;
        let numbers: Vec<u32> = found.messages.iter().map(|found| number(found.peeked.body())).collect();
        assert_eq!((found.matched, numbers), (u64::from(LONG / 2), vec![1, 3, 5]));
        assert_eq!(jobs.remove(&odd)?, u64::from(LONG / 2));
        assert_eq!(jobs.counts()?.ready_bytes, u64::from(LONG / 2 - 1) * 1024);
        drop((worker, held));
        assert!(take_numbers(&jobs, 5000).into_iter().eq((0..10_000).step_by(2)));
        drop(jobs);

        let jobs = kind(folder.open().queue("jobs")).declare()?;
        assert!(take_numbers(&jobs, usize::MAX).into_iter().eq((10_000..LONG).step_by(2)));
    }
    Ok(())
}

#[test]
fn a_consumer_and_two_redrives_at_once_lose_and_double_nothing() -> Test {
    let folder = Folder::new();
    let engine = folder.open();
    let [jobs, moved] = ["jobs", "moved"].map(|name| engine.queue(name).declare().unwrap());
    jobs.publish_batch((0..LONG).map(|index| large(index, index % 3)))?;

    let mut all = std::thread::scope(|scope| {
        (0..2).for_each(|_| {
            drop(scope.spawn(|| jobs.redrive_to(&Filter::new().header("key", 1), &moved).unwrap()))
        });
        take_numbers(&jobs, 6000)
    });

    all.extend(take_numbers(&jobs, usize::MAX).into_iter().inspect(|index| assert_ne!(index % 3, 1)));
    let moved = take_numbers(&moved, usize::MAX);
    assert!(all.is_sorted() && moved.is_sorted() && moved.iter().all(|index| index % 3 == 1));
    all.extend(moved);
    all.sort_unstable();
    assert!(all.into_iter().eq(0..LONG));
    Ok(())
}

#[test]
fn a_find_says_who_holds_a_key_and_how_many_unacked_messages_it_cannot_see() -> Test {
    let (engine, unacked) = (Engine::in_memory(), Filter::new().states([MessageState::Unacked]));
    let (keyed_jobs, plain) = (engine.queue("keyed").order_by_header("key").declare()?, plain_queue());
    let _workers = [&keyed_jobs, &plain].map(|queue| queue.consumer().tag("ann").start().unwrap());
    [&keyed_jobs, &plain]
        .into_iter()
        .try_for_each(|queue| queue.publish_batch(["a1", "a2", "b1"].map(keyed)))?;

    let found = keyed_jobs.find(&unacked.clone().header("key", "a"), 10)?;

    let [holder] = &found.messages[..] else { panic!("{found:?}") };
    assert_eq!(
        (holder.peeked.body(), holder.consumer_tag.as_deref(), found.unacked_unseen),
        (&b"a1"[..], Some("ann"), 0)
    );
    assert_eq!((plain.find(&unacked, 10)?.matched, plain.find(&unacked, 10)?.unacked_unseen), (0, 3));
    Ok(())
}

#[test]
fn delayed_messages_can_be_removed_from_a_queue_and_from_an_exchange() -> Test {
    let folder = Folder::new();
    let engine = folder.open();
    let later = engine.exchange("later", ExchangeKind::Fanout).delayed(true).declare()?;
    let jobs = engine.queue("jobs").declare()?;
    later.bind(&jobs, "")?;
    let wait = |index: u32| {
        Message::builder(large(index, index % 1000)).delay(SECOND + (LONG - index) * MS).build().unwrap()
    };
    jobs.publish_batch((0..LONG).map(wait))?;
    later.publish("", delayed("by mistake", SECOND))?;

    for key in [0, 999, 500] {
        assert_eq!(jobs.remove(&Filter::new().header("key", key))?, 11);
    }
    assert_eq!(later.find(&Filter::new(), 1)?.messages[0].state, MessageState::Delayed);
    assert_eq!(later.remove(&Filter::new().body_contains("mistake"))?, 1);
    folder.1.advance(100 * SECOND);

    let mut worker = jobs.consumer().auto_ack(true).start()?;
    for index in (0..LONG).rev().filter(|index| ![0, 999, 500].contains(&(index % 1000))) {
        assert_eq!(number(next(&mut worker).body()), index);
    }
    assert_eq!(jobs.counts()?.delayed + jobs.counts()?.ready, 0);
    assert_eq!(
        kind(engine.exchange("now", ExchangeKind::Fanout).declare()?.remove(&Filter::new())),
        ErrorKind::InvalidInput
    );
    Ok(())
}

#[test]
fn a_redrive_takes_dead_letters_home_with_a_fresh_count_and_says_why_others_stay() -> Test {
    let (engine, clock) = clocked();
    let dead = engine.queue("dead").declare()?;
    let home =
        |name: &str| engine.queue(name).dead_letter_queue("dead").retry(Retry::after(MS)).delivery_limit(1);
    let (jobs, small, gone) =
        (home("jobs").declare()?, home("small").max_length(1).declare()?, home("gone").declare()?);
    for queue in [&small, &small, &gone] {
        queue.publish(queue.name())?;
        fetch(queue).reject();
    }
    jobs.publish("poison")?;
    for _ in 0..2 {
        fetch(&jobs).nack();
        clock.advance(SECOND);
    }
    gone.delete()?;
    dead.publish("never died")?;
    let reasons = dead.count_by(&Filter::new(), "death.reason")?.values;
    assert_eq!(reasons, [(Some("rejected".into()), 3), (None, 1), (Some("delivery_limit".into()), 1)]);

    let redriven = dead.redrive(&Filter::new())?;

    let why = [
        "it is no dead letter, and no queue was named",
        "queue 'gone' does not exist",
        "queue 'small' is full",
    ];
    assert_eq!((redriven.moved, redriven.stayed), (2, why.map(|reason| (reason.into(), 1)).into()));
    assert_eq!(drain(&dead), ["small", "gone", "never died"]);
    let poison = fetch(&jobs);
    assert_eq!(
        (poison.body(), poison.delivery_count(), &*poison.routing_key()),
        (&b"poison"[..], Some(0), "dead")
    );
    poison.nack();
    assert_eq!(jobs.counts()?.delayed, 1);
    Ok(())
}

#[test]
fn a_removed_message_leaves_no_deduplication_key_and_a_redrive_counts_duplicates() -> Test {
    let engine = new_engine();
    let (jobs, spare) =
        (engine.queue("jobs").deduplicate_for(PATIENCE).declare()?, engine.queue("spare").declare()?);
    jobs.publish(named("a wrong"))?;
    spare.publish_batch(["a right", "a again", "b"].map(named))?;

    jobs.remove(&Filter::new())?;
    let redriven = spare.redrive_to(&Filter::new(), &jobs)?;

    assert_eq!(
        (redriven.moved, redriven.duplicates, drain(&jobs)),
        (3, 1, vec!["a right".into(), "b".into()])
    );
    assert_eq!(kind(jobs.redrive_to(&Filter::new(), &plain_queue())), ErrorKind::InvalidInput);
    Ok(())
}

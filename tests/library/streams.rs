//! Streams, in memory and on disk: where consumers start, groups, retention and restarts.

use std::ops::Range;
use std::time::Instant;

use leveret::{ConsumerBuilder, ExchangeKind, Offset, StreamInfo, StreamQueue};

use super::*;

/// Runs `test` on an engine without a store, and then on one that has one.
fn both(test: impl Fn(&Engine, &ManualClock) -> Test) -> Test {
    let (engine, clock) = clocked();
    test(&engine, &clock)?;
    let folder = tempfile::tempdir().unwrap();
    test(&Engine::builder().clock(&clock).open(folder.path())?, &clock)
}

/// Each body is its number, padded to `bytes`.
fn append(stream: &StreamQueue, numbers: Range<u64>, bytes: usize) -> Test {
    let receipts = Vec::from_iter(numbers.map(|number| stream.publish_confirmed(format!("{number:bytes$}"))));
    receipts.into_iter().try_for_each(|receipt| receipt.wait())
}

/// Acks all that the consumer can get now. Each message must have been appended at the offset that its body names.
fn take_all(consumer: &mut Consumer) -> Vec<u64> {
    let check = |delivery: Delivery| {
        let offset = delivery.offset().unwrap();
        assert_eq!((text(delivery.body()).trim().parse(), delivery.is_redelivered()), (Ok(offset), false));
        delivery.ack();
        offset
    };
    std::iter::from_fn(|| consumer.try_recv().unwrap()).map(check).collect()
}

fn read(stream: &StreamQueue, offset: Offset) -> Vec<u64> {
    take_all(&mut stream.consumer().start_at(offset).start().unwrap())
}

fn member(stream: &StreamQueue) -> ConsumerBuilder {
    stream.consumer().group("billing").start_at(Offset::First)
}

/// The offset, the lag and the number of consumers of the only group.
fn group(stream: &StreamQueue) -> (u64, u64, u64) {
    let [group] = &stream.info().unwrap().groups[..] else { panic!("there is one group") };
    (group.offset, group.lag, group.consumers)
}

/// A stored stream trims on the store's thread, and pauses between two trims.
#[track_caller]
fn trimmed_to(stream: &StreamQueue, clock: &ManualClock, first_offset: u64) -> StreamInfo {
    let began = Instant::now();
    while stream.info().unwrap().first_offset < first_offset && began.elapsed() < PATIENCE {
        clock.advance(MS);
        std::thread::sleep(MS);
    }
    let info = stream.info().unwrap();
    assert_eq!(info.first_offset, first_offset);
    info
}

#[test]
fn a_consumer_starts_exactly_where_it_asks_to() -> Test {
    both(|engine, clock| {
        let log = engine.stream("log").declare()?;
        assert_eq!(read(&log, Offset::Last), [0_u64; 0]);
        append(&log, 0..3, 1)?;
        clock.advance(MS);
        let between = clock.now();
        append(&log, 3..6, 1)?;

        assert_eq!(read(&log, Offset::First), [0, 1, 2, 3, 4, 5]);
        assert_eq!(read(&log, Offset::Last), [5]);
        assert_eq!(read(&log, Offset::At(4)), [4, 5]);
        assert_eq!(read(&log, Offset::Since(between)), [3, 4, 5]);
        assert_eq!(read(&log, Offset::Since(std::time::UNIX_EPOCH)).len(), 6);

        let start = |offset| log.consumer().start_at(offset).start().unwrap();
        let mut waiting = [Offset::Next, Offset::At(7), Offset::Since(between + SECOND)].map(start);
        append(&log, 6..9, 1)?;
        assert_eq!(waiting.each_mut().map(take_all), [vec![6, 7, 8], vec![7, 8], vec![6, 7, 8]]);
        Ok(())
    })
}

#[test]
fn consumers_beside_publishers_each_get_every_message_in_one_order() -> Test {
    both(|engine, _| {
        let log = &engine.stream("log").declare()?;
        let follow = |prefetch: u32| {
            let mut consumer = log.consumer().prefetch(prefetch).start_at(Offset::First).start().unwrap();
            let take = |offset| {
                let delivery = next(&mut consumer);
                assert_eq!(delivery.offset(), Some(offset));
                (number(delivery.body()), delivery.ack()).0
            };
            Vec::from_iter((0..4000).map(take))
        };
        let [first, second, third] = std::thread::scope(|scope| {
            for half in [0..2000_u32, 2000..4000] {
                scope.spawn(|| half.for_each(|number| log.publish(number.to_le_bytes().repeat(50)).unwrap()));
            }
            [1, 64, 0]
                .map(|prefetch| scope.spawn(move || follow(prefetch)))
                .map(|thread| thread.join().unwrap())
        });

        assert!(first == second && second == third);
        assert!(first.iter().copied().filter(|number| *number < 2000).eq(0..2000));
        assert!(first.iter().copied().filter(|number| *number >= 2000).eq(2000..4000));
        Ok(())
    })
}

#[test]
fn a_filter_is_exact_and_a_group_moves_past_what_it_leaves_out() -> Test {
    both(|engine, _| {
        let log = engine.stream("log").declare()?;
        for (number, colour) in ["red", "blue", "", "green", "red", "blue"].into_iter().enumerate() {
            let message = Message::builder(number.to_string());
            let name = if colour.is_empty() { "other" } else { "x-stream-filter-value" };
            log.publish(message.header(name, colour).build()?)?;
        }
        let from_first = || log.consumer().start_at(Offset::First);

        assert_eq!(take_all(&mut from_first().filter(["red", "green"]).start()?), [0, 3, 4]);
        assert_eq!(take_all(&mut from_first().filter(["blue"]).match_unfiltered(true).start()?), [1, 2, 5]);
        assert_eq!(take_all(&mut member(&log).filter(["green"]).start()?), [3]);
        assert_eq!(group(&log), (6, 0, 0));
        Ok(())
    })
}

#[test]
fn a_standby_takes_over_at_the_first_message_that_is_not_acked() -> Test {
    both(|engine, _| {
        let log = engine.stream("log").declare()?;
        append(&log, 0..6, 1)?;
        let (mut active, mut standby) = (member(&log).prefetch(4).start()?, member(&log).start()?);
        let [first, second, third, fourth] = arrived(&mut active).try_into().unwrap();
        first.ack();
        second.reject();
        fourth.ack();
        assert_eq!((take_all(&mut standby), group(&log)), (vec![], (2, 4, 2)));
        assert_eq!(log.as_queue().consumers()?.iter().filter(|it| it.active).count(), 1);

        third.nack();
        assert_eq!((take_all(&mut active), group(&log)), (vec![4, 5], (2, 4, 2)));
        drop(active);

        assert_eq!((take_all(&mut standby), group(&log)), (vec![2, 3, 4, 5], (6, 0, 1)));
        Ok(())
    })
}

#[test]
fn the_ack_of_a_replaced_consumer_does_not_move_its_group() -> Test {
    both(|engine, _| {
        let log = engine.stream("log").declare()?;
        append(&log, 0..1, 1)?;
        let stale = next(&mut member(&log).start()?);
        let mut successor = member(&log).start()?;
        let current = next(&mut successor);

        stale.ack();
        assert_eq!(group(&log), (0, 1, 1));
        current.ack();
        assert_eq!(group(&log), (1, 0, 1));
        Ok(())
    })
}

#[test]
fn a_group_keeps_its_offset_until_it_is_deleted() -> Test {
    both(|engine, _| {
        let log = engine.stream("log").declare()?;
        append(&log, 0..2, 1)?;
        let mut consumer = member(&log).auto_ack(true).start()?;
        assert_eq!(take_all(&mut consumer), [0, 1]);
        assert_eq!(kind(log.delete_group("billing")), ErrorKind::Conflict);
        drop(consumer);
        assert_eq!(take_all(&mut member(&log).start()?), [0_u64; 0]);

        log.delete_group("billing")?;

        assert_eq!(kind(log.delete_group("billing")), ErrorKind::NotFound);
        assert_eq!(take_all(&mut member(&log).start()?), [0, 1]);
        Ok(())
    })
}

#[test]
fn a_consumer_that_times_out_gives_way_to_the_standby() -> Test {
    both(|engine, clock| {
        let log = engine.stream("log").declare()?;
        append(&log, 0..2, 1)?;
        let (mut stuck, mut standby) = (member(&log).timeout(SECOND).start()?, member(&log).start()?);
        next(&mut stuck).ack();
        let _held = next(&mut stuck);

        clock.advance(SECOND);

        assert_eq!(take_all(&mut standby), [1]);
        Ok(())
    })
}

#[test]
fn messages_go_when_they_are_too_old_although_nothing_is_published() -> Test {
    both(|engine, clock| {
        let log = engine.stream("log").max_age(100 * SECOND).declare()?;
        append(&log, 0..3, 1)?;
        clock.advance(70 * SECOND);
        append(&log, 3..5, 1)?;
        clock.advance(30 * SECOND - MS);
        assert_eq!(read(&log, Offset::First), [0, 1, 2, 3, 4]);

        clock.advance(MS);
        trimmed_to(&log, clock, 3);
        assert_eq!(read(&log, Offset::At(1)), [3, 4]);

        clock.advance(70 * SECOND);
        assert_eq!(trimmed_to(&log, clock, 5).bytes, 0);
        append(&log, 5..6, 1)?;
        assert_eq!(read(&log, Offset::First), [5]);
        Ok(())
    })
}

#[test]
fn the_size_limit_is_exact_but_spares_the_newest_message() -> Test {
    both(|engine, clock| {
        let log = engine.stream("log").max_bytes(11_000).declare()?;
        append(&log, 0..50, 1000)?;
        assert!((10_000..=11_000).contains(&trimmed_to(&log, clock, 40).bytes));
        assert_eq!(read(&log, Offset::First), Vec::from_iter(40..50));

        append(&log, 50..51, 20_000)?;

        trimmed_to(&log, clock, 50);
        assert_eq!(read(&log, Offset::First), [50]);
        Ok(())
    })
}

#[test]
fn a_slow_consumer_is_spared_within_the_grace_and_what_it_misses_beyond_is_counted() -> Test {
    both(|engine, clock| {
        let log = engine.stream("log").max_bytes(11_000).grace_bytes(100_000).declare()?;
        let mut slow = log.consumer().prefetch(1).start()?;
        append(&log, 0..90, 1000)?;
        assert_eq!(take_all(&mut slow), Vec::from_iter(0..90));
        trimmed_to(&log, clock, 80);

        append(&log, 90..91, 1000)?;
        let held = next(&mut slow);
        append(&log, 91..3000, 1000)?;
        let first_kept = 3000 - 111_000 / size_of_each(&log)?;
        trimmed_to(&log, clock, first_kept);
        held.ack();

        let rest = take_all(&mut slow);
        assert!(rest.is_sorted() && rest.ends_with(&Vec::from_iter(first_kept..3000)));
        assert_eq!(log.info()?.skipped, 3000 - 91 - rest.len() as u64);
        assert!(log.info()?.skipped > 0);
        Ok(())
    })
}

/// What each of a stream's messages counts as, if they are all alike.
fn size_of_each(stream: &StreamQueue) -> Result<u64, Error> {
    stream.info().map(|info| info.bytes / (info.next_offset - info.first_offset))
}

#[test]
fn a_transaction_appends_and_moves_a_group_only_if_it_commits() -> Test {
    both(|engine, _| {
        let (input, output) = (engine.stream("input").declare()?, engine.stream("output").declare()?);
        append(&input, 0..2, 1)?;
        let mut consumer = member(&input).start()?;
        for commits in [true, false] {
            let (mut transaction, delivery) = (engine.transaction(), next(&mut consumer));
            transaction.publish(output.as_queue(), delivery.message().clone())?;
            transaction.ack(delivery)?;
            if commits { transaction.commit()? } else { transaction.rollback() }
        }
        append(&output, 1..2, 1)?;

        assert_eq!((read(&output, Offset::First), group(&input)), (vec![0, 1], (1, 1, 1)));
        Ok(())
    })
}

#[test]
fn a_restart_keeps_messages_offsets_times_and_groups() -> Test {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let open = || {
        let engine = Engine::builder().clock(&clock).open(folder.path())?;
        Ok::<_, Error>((engine.stream("log").max_age(100 * SECOND).declare()?, engine))
    };
    let (log, engine) = open()?;
    engine.exchange("events", ExchangeKind::Fanout).declare()?.bind(&log, "")?;
    append(&log, 0..3, 1)?;
    clock.advance(50 * SECOND);
    log.publish(Message::builder("3").persistent(false).build()?)?;
    let mut consumer = member(&log).start()?;
    (0..2).for_each(|_| next(&mut consumer).ack());
    engine.close()?;

    let (log, engine) = open()?;
    engine.find_exchange("events")?.publish("", "4")?;
    assert_eq!((read(&log, Offset::Since(clock.now())), group(&log)), (vec![3, 4], (2, 3, 0)));
    engine.close()?;

    clock.advance(50 * SECOND);
    let (log, _engine) = open()?;
    trimmed_to(&log, &clock, 3);
    assert_eq!(take_all(&mut member(&log).start()?), [3, 4]);
    Ok(())
}

#[test]
fn a_stream_far_larger_than_memory_is_written_and_replayed() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::builder().memory_limit(4 << 20).open(folder.path())?;
    let log = engine.stream("log").declare()?;
    let _stalled = log.consumer().prefetch(1).start()?;
    (0..40).try_for_each(|round| append(&log, round * 64..(round + 1) * 64, 10_000))?;

    assert_eq!(read(&log, Offset::First), Vec::from_iter(0..40 * 64));
    assert_eq!(text(log.as_queue().peek(2000, 1)?[0].body()).trim(), "2000");
    Ok(())
}

#[test]
fn a_consumer_whose_pages_were_evicted_reads_on_although_nothing_is_published() -> Test {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let engine = Engine::builder().clock(&clock).memory_limit(4 << 20).open(folder.path())?;
    let log = engine.stream("log").declare()?;
    append(&log, 0..100, 1)?;
    let mut consumer = log.consumer().start_at(Offset::First).prefetch(10).start()?;
    let held = arrived(&mut consumer);

    let mut ballast = engine.transaction();
    ballast.publish(log.as_queue(), vec![0_u8; 1_500_000])?;
    let mut more = engine.transaction();
    more.publish(log.as_queue(), vec![0_u8; 1_500_000])?;
    for _ in 0..10 {
        clock.advance(SECOND);
        std::thread::sleep(10 * MS);
    }
    held.into_iter().for_each(Delivery::ack);

    assert_eq!(take_all(&mut consumer), Vec::from_iter(10..100));
    Ok(())
}

#[test]
fn what_suits_only_a_queue_or_only_a_stream_is_refused() -> Test {
    let engine = new_engine();
    let (log, jobs) = (engine.stream("log").declare()?, engine.queue("jobs").declare()?);

    assert_eq!([kind(log.as_queue().get()), kind(log.as_queue().purge())], [ErrorKind::Unsupported; 2]);
    assert_eq!(
        [kind(engine.stream("jobs").declare()), kind(engine.queue("log").declare())],
        [ErrorKind::Conflict; 2]
    );
    for consumer in [jobs.consumer().group("a"), log.consumer().group(""), log.consumer().priority(1)] {
        assert_eq!(kind(consumer.start()), ErrorKind::InvalidInput);
    }
    assert_eq!(kind(engine.stream("brief").max_age(Duration::ZERO).declare()), ErrorKind::InvalidInput);
    Ok(())
}

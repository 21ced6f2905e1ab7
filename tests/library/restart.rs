//! What a folder keeps from one engine to the next.

use leveret::{ExchangeKind, Retry};
use tempfile::TempDir;

use crate::*;

/// A folder, and a clock that goes on across restarts.
struct Site(TempDir, ManualClock);

impl Site {
    fn new() -> Site {
        Site(tempfile::tempdir().unwrap(), ManualClock::new())
    }

    fn open(&self) -> Result<Engine, Error> {
        Engine::builder().clock(&self.1).open(self.0.path())
    }

    fn restart(&self, engine: &Engine) -> Engine {
        engine.close().unwrap();
        self.open().unwrap()
    }
}

#[test]
fn the_first_example_works_across_a_restart() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let start = || Engine::open(folder.path().join("data"))?.queue("jobs").declare();
    start()?.publish("resize 42.png")?;

    let mut worker = start()?.consumer().prefetch(16).start()?;
    let delivery = worker.recv()?;
    assert_eq!((delivery.body(), delivery.is_redelivered()), (&b"resize 42.png"[..], false));
    delivery.ack();
    drop(worker);

    assert_eq!(start()?.counts()?.ready, 0);
    Ok(())
}

fn transient(message: impl Into<Message>) -> Message {
    Message::builder(message.into()).persistent(false).build().unwrap()
}

#[test]
fn a_quorum_queue_keeps_transient_messages_their_counts_and_what_is_delayed_for_it() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let dead = engine.queue("dead").quorum(true).declare()?;
    let jobs = engine.queue("jobs").quorum(true).dead_letter_queue("dead").declare()?;
    let later = engine.exchange("later", ExchangeKind::Fanout).delayed(true).declare()?;
    later.bind(&jobs, "")?;
    later.publish("", transient(delayed("delayed", SECOND)))?;
    jobs.publish_batch(["rejected", "nacked", "waiting"].map(transient))?;
    fetch(&jobs).reject();
    fetch(&jobs).nack();
    drop(dead);

    let engine = site.restart(&engine);

    site.1.advance(SECOND);
    let jobs = engine.find_queue("jobs")?;
    assert_eq!(fetch(&jobs).delivery_count(), Some(1));
    assert_eq!(drain(&jobs), ["nacked", "waiting", "delayed"]);
    assert_eq!(drain(&engine.find_queue("dead")?), ["rejected"]);
    Ok(())
}

#[test]
fn a_persistent_duplicate_takes_the_place_of_a_transient_original_that_was_not_acked() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let jobs = engine.queue("jobs").deduplicate(true).declare()?;
    jobs.publish_batch(["a1", "b1"].map(named).map(transient))?;
    jobs.publish_batch(["a2", "b2", "b3"].map(named))?;
    fetch(&jobs).ack();
    assert_eq!(jobs.counts()?.ready, 1);

    assert_eq!(drain(&site.restart(&engine).find_queue("jobs")?), ["b2"]);
    Ok(())
}

#[test]
fn under_at_least_once_dead_letters_wait_for_a_queue_across_a_restart() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let jobs = engine.queue("jobs").dead_letter_queue("dead").message_ttl(SECOND);
    let jobs = jobs.argument("x-dead-letter-strategy", "at-least-once").declare()?;
    // More than a queue keeps in memory.
    jobs.publish_batch((0..12_u8).map(|number| vec![number; 1 << 20]))?;
    fetch(&jobs).reject();
    (0..3).for_each(|_| site.1.advance(SECOND));
    assert!(jobs.get()?.is_none());
    assert_eq!(jobs.counts()?.delayed, 12);

    let engine = site.restart(&engine);
    let mut dead = engine.queue("dead").declare()?.consumer().start()?;
    site.1.advance(2 * SECOND);

    for number in 0..12 {
        let letter = next(&mut dead);
        let reason = letter.message().header("x-first-death-reason");
        assert_eq!(
            (letter.body()[0], reason),
            (number, Some(if number == 0 { "rejected" } else { "expired" }.into()))
        );
        letter.ack();
    }
    assert_eq!(engine.find_queue("jobs")?.counts()?, Default::default());
    Ok(())
}

#[test]
fn a_dead_letter_is_routed_by_its_hidden_bcc_keys_also_after_a_restart() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let [inbound, graves] =
        ["in", "graves"].map(|name| engine.exchange(name, ExchangeKind::Direct).declare().unwrap());
    let jobs = engine.queue("jobs").dead_letter_exchange("graves").declare()?;
    inbound.bind(&jobs, "to")?;
    graves.bind(&engine.queue("hidden").declare()?, "secret")?;
    let blind = |body| Message::builder(body).bcc(["secret"]).build().unwrap();
    inbound.publish("to", transient(blind("before")))?;
    inbound.publish("to", blind("after"))?;
    let pass_on = |engine: &Engine| {
        let jobs = engine.find_queue("jobs").unwrap();
        fetch(&jobs).nack();
        let job = fetch(&jobs);
        assert_eq!(job.message().header("BCC"), None);
        job.reject();
        let letter = fetch(&engine.find_queue("hidden").unwrap());
        assert!(!format!("{:?}", letter.message()).contains("secret"));
        text(letter.body())
    };

    assert_eq!([pass_on(&engine), pass_on(&site.restart(&engine))], ["before", "after"]);
    Ok(())
}

#[test]
fn even_a_delivery_keeps_the_engine_open_and_its_ack_counts() -> Test {
    let site = Site::new();
    let jobs = site.open()?.queue("jobs").declare()?;
    jobs.publish("job")?;
    let delivery = fetch(&jobs);
    drop(jobs);

    assert_eq!(kind(site.open()), ErrorKind::Locked);
    delivery.ack();

    assert_eq!(site.open()?.find_queue("jobs")?.counts()?.ready, 0);
    Ok(())
}

#[test]
fn what_was_out_at_a_close_is_marked_and_in_its_place() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish_batch(["out", "acked", "auto-acked", "fresh"])?;
    let out = fetch(&jobs);
    fetch(&jobs).ack();
    drop(jobs.consumer().auto_ack(true).start()?.recv()?);
    jobs.publish("last")?;

    let engine = site.restart(&engine);
    out.ack();

    let jobs = engine.find_queue("jobs")?;
    let marks: Vec<_> = jobs.peek(0, 9)?.iter().map(|job| job.is_redelivered()).collect();
    assert_eq!((marks[0], marks[2]), (true, false));
    assert_eq!(drain(&jobs), ["out", "fresh", "last"]);
    Ok(())
}

#[test]
fn everything_is_durable_unless_it_says_otherwise() -> Test {
    let site = Site::new();
    let engine = site.open()?.virtual_host("shop")?;
    let (events, jobs) =
        (engine.exchange("events", ExchangeKind::Topic).declare()?, engine.queue("jobs").declare()?);
    events.bind(&jobs, "job.#")?;
    engine.queue("scratch").durable(false).declare()?.publish("lost")?;
    engine.exchange("scratch", ExchangeKind::Direct).durable(false).declare()?;
    engine.queue("deleted").declare()?.delete()?;
    events.publish("job.old", Message::builder("kept").message_id("42").build()?)?;
    jobs.publish(Message::builder("transient").persistent(false).build()?)?;

    let engine = site.restart(&engine).virtual_host("shop")?;

    assert_eq!(engine.queues().iter().map(Queue::name).collect::<Vec<_>>(), ["jobs"]);
    assert_eq!(kind(engine.find_exchange("scratch")), ErrorKind::NotFound);
    engine.find_exchange("events")?.publish("job.new", "new")?;
    let jobs = engine.find_queue("jobs")?;
    let kept = &jobs.peek(0, 1)?[0];
    assert_eq!((&*kept.routing_key(), kept.message().message_id()), ("job.old", Some("42")));
    assert_eq!(drain(&jobs), ["kept", "new"]);
    Ok(())
}

#[test]
fn a_copy_of_a_running_folder_has_all_that_was_confirmed_or_committed() -> Test {
    let (site, copy) = (Site::new(), Site::new());
    let engine = site.open()?;
    let (jobs, results) = (engine.queue("jobs").declare()?, engine.queue("results").declare()?);
    jobs.publish("done")?;
    let mut transaction = engine.transaction();
    transaction.ack(fetch(&jobs))?;
    transaction.publish(&results, "result")?;
    transaction.commit()?;
    jobs.publish_confirmed("confirmed").wait()?;

    for file in std::fs::read_dir(site.0.path()).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.0.path().join(file.file_name())).unwrap();
    }

    let engine = copy.open()?;
    assert!(engine.find_queue("jobs")?.peek(0, 1)?[0].is_redelivered());
    assert_eq!(engine.queues().iter().map(drain).collect::<Vec<_>>(), [["confirmed"], ["result"]]);
    Ok(())
}

#[test]
fn delays_and_retries_keep_their_deadlines() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let jobs = engine.queue("jobs").retry(Retry::after(3 * SECOND)).declare()?;
    let later = engine.exchange("later", ExchangeKind::Fanout).delayed(true).declare()?;
    later.bind(&jobs, "")?;
    jobs.publish(delayed("in the queue", SECOND))?;
    later.publish("", delayed("in the exchange", 2 * SECOND))?;
    jobs.publish("retried")?;
    fetch(&jobs).nack();

    let engine = site.restart(&engine);

    let jobs = engine.find_queue("jobs")?;
    for expected in ["in the queue", "in the exchange", "retried"] {
        site.1.advance(SECOND - MS);
        assert!(jobs.get()?.is_none());
        site.1.advance(MS);
        assert_eq!(drain(&jobs), [expected]);
    }
    assert_eq!(site.restart(&engine).find_queue("jobs")?.counts()?, Default::default());
    Ok(())
}

#[test]
fn keys_are_still_held_and_remembered() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    let once = engine.queue("once").deduplicate_for(SECOND).declare()?;
    once.publish_batch(["a1", "b1"].map(named))?;
    fetch(&once).ack();
    engine.queue("ordered").order_by_header("key").declare()?.publish_batch(["a1", "a2", "b1"].map(keyed))?;

    let engine = site.restart(&engine);

    let (once, ordered) = (engine.find_queue("once")?, engine.find_queue("ordered")?);
    once.publish_batch(["a2", "b2", "c1"].map(named))?;
    assert_eq!(drain(&once), ["b1", "c1"]);
    assert_eq!(bodies(&arrived(&mut ordered.consumer().start()?)), ["a1", "b1"]);
    Ok(())
}

#[test]
fn what_expires_while_the_engine_is_down_is_dead_lettered_at_the_start() -> Test {
    let site = Site::new();
    let engine = site.open()?;
    engine.queue("jobs").message_ttl(SECOND).dead_letter_queue("dead").declare()?.publish("job")?;
    engine.queue("dead").declare()?;
    engine.close()?;

    site.1.advance(SECOND);
    let engine = site.restart(&site.open()?);

    assert_eq!(engine.queues().iter().map(|queue| drain(queue).len()).collect::<Vec<_>>(), [1, 0]);
    Ok(())
}

#[test]
fn a_backlog_far_above_the_memory_limit_comes_back_whole_and_in_order() -> Test {
    const COUNT: u32 = 3000;
    for durable in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let open = || {
            Engine::builder()
                .memory_limit(2 << 20)
                .open(folder.path())?
                .queue("jobs")
                .durable(durable)
                .declare()
        };
        let mut jobs = open()?;
        for number in 0..COUNT {
            jobs.publish(number.to_le_bytes().repeat(2000))?;
        }
        if durable {
            drop(jobs);
            jobs = open()?;
        }

        assert_eq!(number(jobs.peek(2500, 1)?[0].body()), 2500);
        let mut worker = jobs.consumer().start()?;
        for expected in 0..COUNT {
            let job = next(&mut worker);
            assert_eq!(job.body(), expected.to_le_bytes().repeat(2000));
            job.ack();
        }
    }
    Ok(())
}

#[test]
fn a_folder_that_holds_something_else_is_refused_and_left_alone() {
    let site = Site::new();
    std::fs::write(site.0.path().join("notes.txt"), "mine").unwrap();

    let error = site.open().unwrap_err();

    assert!(error.to_string().contains(site.0.path().to_str().unwrap()), "{error}");
    assert_eq!(std::fs::read_dir(site.0.path()).unwrap().count(), 1);
}

#[test]
fn a_close_in_the_midst_of_work_loses_nothing_confirmed_and_keeps_each_key_in_order() -> Test {
    const KEYS: u32 = 7;
    let folder = tempfile::tempdir().unwrap();
    let (report, done) = crossbeam_channel::unbounded();
    let (mut sent, mut confirmed, mut seen) = (0_u32, Vec::new(), Vec::new());
    for _ in 0..5 {
        let engine = Engine::open(folder.path())?;
        let jobs = engine.queue("jobs").order_by_header("key").retry(Retry::after(MS)).declare()?;
        let start_worker = || {
            let report = report.clone();
            jobs.consumer().prefetch(2).spawn(move |job| {
                let number = number(job.body());
                if !number.is_multiple_of(50) || job.is_redelivered() {
                    report.send(number).unwrap();
                    job.ack();
                }
            })
        };
        let workers = [start_worker()?, start_worker()?];
        let mut receipts = Vec::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                seen.extend((0..100).map(|_| done.recv_timeout(PATIENCE).unwrap()));
                engine.close().unwrap();
            });
            for number in sent..sent + 1000 {
                let message = Message::builder(number.to_le_bytes()).header("key", number % KEYS).build();
                receipts.push((number, jobs.publish_confirmed(message.unwrap())));
            }
        });
        sent += 1000;
        for (number, mut receipt) in receipts {
            match receipt.wait_timeout(PATIENCE) {
                Ok(()) => confirmed.push(number),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Closed),
            }
        }
        assert_eq!(workers.map(|worker| kind(worker.join())), [ErrorKind::Closed; 2]);
        seen.extend(done.try_iter());
    }
    seen.extend(
        Engine::open(folder.path())?.find_queue("jobs")?.peek(0, 5000)?.iter().map(|job| number(job.body())),
    );

    // A job whose ack came after a close is seen twice, but before any other of its key.
    assert!((0..KEYS).all(|key| seen.iter().filter(|number| *number % KEYS == key).is_sorted()));
    seen.sort_unstable();
    assert!(confirmed.iter().all(|number| seen.binary_search(number).is_ok()));
    Ok(())
}

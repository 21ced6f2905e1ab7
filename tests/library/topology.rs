//! Declaring, finding and deleting, and how long handles last.

use std::fmt::Debug;

use leveret::*;

use crate::*;

#[cfg(feature = "server")]
#[test]
fn the_first_example_works_beside_a_server() -> Test {
    let engine = Engine::in_memory();
    let jobs = engine.queue("jobs").declare()?;
    let mut worker = jobs.consumer().prefetch(16).start()?;

    jobs.publish("resize 42.png")?;
    let delivery = worker.recv()?;
    assert_eq!(delivery.body(), b"resize 42.png");
    delivery.ack();

    let server = Server::bind(&engine, "127.0.0.1:0")?;
    assert_ne!(server.local_addr().port(), 0);
    Ok(())
}

#[test]
fn the_public_types_can_cross_threads() {
    fn shared<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
    fn owned<T: Debug + Send + Sync + Unpin + 'static>() {}
    let _ = (shared::<Engine>, shared::<Queue>, shared::<Exchange>, shared::<Message>, shared::<Error>);
    let _ = (shared::<EngineBuilder>, shared::<QueueBuilder>, shared::<ExchangeBuilder>);
    let _ = (shared::<ConsumerBuilder>, shared::<ManualClock>, shared::<SharedPrefetch>, shared::<Refused>);
    let _ = (owned::<Consumer>, owned::<CallbackConsumer>, owned::<Delivery>, owned::<Receipt>);
    let _ = (owned::<Transaction>, owned::<Select>, shared::<Job>, shared::<TypedQueue<u8>>);
    fn unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    let _ = (unwind_safe::<(Engine, Queue, Exchange, Consumer, Delivery)>, unwind_safe::<(Message, Error)>);
    assert!(size_of::<Delivery>() <= 64, "a delivery fits in a cache line");
}

#[test]
fn declaring_again_finds_the_queue_unless_the_settings_differ() -> Test {
    let engine = new_engine();
    engine.queue("jobs").message_ttl(60 * SECOND).declare()?.publish("job")?;

    let again = engine.queue("jobs").argument("x-message-ttl", 60_000).deduplicate(false).declare()?;

    assert_eq!(again.counts()?.ready, 1);
    assert_eq!(kind(engine.queue("jobs").declare()), ErrorKind::Conflict);
    assert_eq!(engine.find_queue("jobs")?.counts()?.ready_bytes, 3);
    assert_eq!(kind(engine.find_queue("other")), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let engine = new_engine();
    let queue = || engine.queue("jobs");
    for (builder, name) in [
        (queue().message_ttl(Duration::MAX), "x-message-ttl"),
        (queue().expires(Duration::ZERO), "x-expires"),
        (queue().retry(Retry::after(SECOND).multiplier(f64::NAN)), "x-delayed-retry-multiplier"),
        (queue().retry(Retry::after(SECOND).max(MS)), "x-delayed-retry-max"),
        (queue().order_by_header(""), "x-group-header"),
        (queue().deduplication_cache_size(0), "x-cache-size"),
        (queue().dead_letter_routing_key("dead"), "x-dead-letter-routing-key"),
        (queue().quorum(true).auto_delete(true), "auto-delete"),
        (queue().argument("x-queue-type", "ring"), "ring"),
        (engine.queue("q".repeat(256)), "255"),
    ] {
        let error = builder.declare().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(name), "{error}");
    }
    assert_eq!(kind(engine.queue("amq.mine").declare()), ErrorKind::AccessRefused);
    assert!(engine.queues().is_empty());
}

#[test]
fn queues_and_exchanges_are_listed_by_name() -> Test {
    let engine = new_engine();
    let chosen = engine.queue("").declare()?;
    engine.queue("c").declare()?;
    engine.queue("b").declare()?;
    engine.exchange("logs", ExchangeKind::Topic).declare()?;

    assert_eq!(engine.queues().iter().map(Queue::name).collect::<Vec<_>>(), [chosen.name(), "b", "c"]);
    assert_eq!(engine.exchanges().last().map(Exchange::name), Some("logs"));
    Ok(())
}

#[test]
fn a_handle_fails_after_a_delete_even_when_the_name_is_used_again() -> Test {
    let engine = new_engine();
    let old = engine.queue("jobs").declare()?;
    old.publish_batch(["1", "2", "3"])?;
    let out = fetch(&old);

    assert_eq!(old.delete()?, 2);
    let new = engine.queue("jobs").declare()?;
    out.nack();

    assert_all_fail(&old, ErrorKind::Deleted);
    assert_eq!(kind(engine.find_exchange("amq.direct")?.bind(&old, "key")), ErrorKind::Deleted);
    assert_eq!(new.counts()?, Counts::default());
    Ok(())
}

#[test]
fn after_a_close_every_call_says_so() -> Test {
    let engine = new_engine();
    let (jobs, exchange) = (engine.queue("jobs").declare()?, engine.find_exchange("amq.fanout")?);

    engine.close()?;

    assert_all_fail(&jobs, ErrorKind::Closed);
    let kinds = [
        kind(engine.queue("other").declare()),
        kind(engine.find_queue("jobs")),
        kind(engine.virtual_host("other")),
        kind(engine.virtual_host("/")),
        kind(engine.transaction().commit()),
        kind(exchange.publish("", "job")),
    ];
    assert_eq!(kinds, [ErrorKind::Closed; 6]);
    engine.close()
}

#[track_caller]
fn assert_all_fail(queue: &Queue, expected: ErrorKind) {
    let kinds = [
        kind(queue.publish("job")),
        kind(queue.publish_confirmed("job").wait()),
        queue.try_publish("job").unwrap_err().kind(),
        queue.publish_batch(["job"]).unwrap_err().kind(),
        kind(queue.consumer().start()),
        kind(queue.consumers()),
        kind(queue.cancel_consumer("tag")),
        kind(queue.get()),
        kind(queue.peek(0, 1)),
        kind(queue.counts()),
        kind(queue.purge()),
        kind(queue.delete()),
    ];
    assert_eq!(kinds, [expected; 12]);
}

#[test]
fn a_conditional_delete_spares_a_queue_that_is_in_use_or_not_empty() -> Test {
    let jobs = plain_queue();
    let worker = jobs.consumer().prefetch(1).start()?;
    jobs.publish_batch(["out", "ready"])?;

    assert_eq!(kind(jobs.delete_if_unused()), ErrorKind::Conflict);
    assert_eq!(kind(jobs.delete_if_empty()), ErrorKind::Conflict);
    assert_eq!(jobs.purge()?, 1);

    drop(worker);
    assert_eq!(jobs.delete_if_unused()?, 1);
    Ok(())
}

#[test]
fn an_auto_delete_queue_goes_with_its_last_consumer() -> Test {
    let engine = new_engine();
    let jobs = engine.queue("jobs").auto_delete(true).declare()?;
    let (first, second) = (jobs.consumer().start()?, jobs.consumer().start()?);

    drop(first);
    engine.find_queue("jobs")?;
    drop(second);

    assert_eq!(kind(engine.find_queue("jobs")), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn virtual_hosts_keep_their_queues_apart() -> Test {
    let engine = Engine::builder().virtual_host("shop").in_memory()?;
    let jobs = engine.queue("jobs").declare()?;
    let other = engine.virtual_host("mail")?;

    assert_eq!(kind(other.find_queue("jobs")), ErrorKind::NotFound);
    other.queue("jobs").declare()?;
    assert_eq!(kind(other.find_exchange("amq.fanout")?.bind(&jobs, "")), ErrorKind::InvalidInput);
    other.virtual_host("shop")?.find_queue("jobs")?.publish("job")?;
    assert_eq!(drain(&jobs), ["job"]);
    assert_eq!(kind(engine.virtual_host("")), ErrorKind::InvalidInput);
    assert_eq!(kind(Engine::builder().virtual_host("").in_memory()), ErrorKind::InvalidInput);
    Ok(())
}

//! Async handlers, and sharing a runtime's thread with other tasks.

use std::future::pending;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use futures::channel::oneshot;
use leveret::{ExchangeKind, TraceContext};

use crate::jobs::Digits;
use crate::lifetimes::{death, with_dead_letters};
use crate::*;

async fn emptied(queue: Queue) {
    queue.wait_until_empty_async(PATIENCE).await.unwrap();
}

#[tokio::test]
async fn ok_acks_and_an_error_or_a_panic_retries() -> Test {
    let (jobs, dead) = with_dead_letters(&new_engine(), |queue| queue.delivery_limit(1));
    jobs.publish_batch(["1", "2", "3", "4", "junk"])?;
    let calls = Mutex::new(Vec::new());

    let worker = jobs.typed_with(Digits).worker().shutdown_on(emptied(jobs.clone()), PATIENCE);
    let handled = worker.run(async |number, job| {
        calls.lock().unwrap().push((number, job.attempt()));
        match (number, job.attempt()) {
            (2, _) => return Err("it failed"),
            (3, 1) => panic!("it panicked"),
            (4, _) => job.reject("it never will work"),
            _ => {}
        }
        Ok(())
    });
    handled.await?;

    assert_eq!(*calls.lock().unwrap(), [(1, 1), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1)]);
    assert_eq!([(); 3].map(|()| death(&dead)), ["2 delivery_limit", "4 rejected", "junk rejected"]);
    assert_eq!(jobs.totals()?.acked, 2);
    Ok(())
}

#[tokio::test]
async fn as_many_handlers_run_at_once_as_are_allowed() -> Test {
    let jobs = plain_queue();
    jobs.publish_batch(["job"; 12])?;
    let (running, most, all_three) = (AtomicU32::new(0), AtomicU32::new(0), tokio::sync::Barrier::new(3));

    let worker = jobs.worker().concurrency(3).shutdown_on(emptied(jobs.clone()), PATIENCE);
    let handled = worker.run(async |_, _| {
        most.fetch_max(running.fetch_add(1, Relaxed) + 1, Relaxed);
        all_three.wait().await;
        running.fetch_sub(1, Relaxed);
        Test::Ok(())
    });
    handled.await?;

    assert_eq!(most.into_inner(), 3);
    assert_eq!(
        kind(jobs.worker().concurrency(0).run(async |_, _| Test::Ok(())).await),
        ErrorKind::InvalidInput
    );
    Ok(())
}

#[tokio::test]
async fn a_shutdown_lets_jobs_finish_and_gives_back_uncounted_those_that_do_not() -> Test {
    let jobs = new_engine().queue("jobs").delivery_limit(0).declare()?;
    jobs.publish_batch(["stuck", "slow", "never begun"])?;
    let (stop, stopped) = oneshot::channel();
    let stop = Mutex::new(Some(stop));

    let outcome = jobs.worker().concurrency(2).shutdown_on(stopped, 100 * MS).run(async |message, _| {
        if message.body() == b"stuck" {
            pending::<()>().await;
        }
        stop.lock().unwrap().take().unwrap().send(()).unwrap();
        for _ in 0..3 {
            tokio::task::yield_now().await;
        }
        Test::Ok(())
    });

    assert_eq!(kind(outcome.await), ErrorKind::TimedOut);
    jobs.wait_until_unused(PATIENCE)?;
    assert_eq!(drain(&jobs), ["stuck", "never begun"]);
    Ok(())
}

#[tokio::test]
async fn a_worker_goes_on_after_a_timeout_and_ends_with_its_queue() -> Test {
    let (engine, clock) = clocked();
    let jobs = engine.queue("jobs").declare()?;
    jobs.publish("job")?;
    jobs.close()?;

    let handled = jobs.worker().timeout(SECOND).run(async |_, job| {
        clock.advance(if job.attempt() == 1 { SECOND } else { MS });
        Test::Ok(())
    });
    handled.await?;

    assert_eq!((jobs.totals()?.delivered, jobs.totals()?.acked), (2, 1));
    Ok(())
}

#[tokio::test]
async fn a_trace_passes_from_job_to_job_and_to_no_other() -> Test {
    let jobs = plain_queue().typed_with(Digits);
    let trace =
        TraceContext::parse("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01")?.with_state("a=b");
    trace.in_scope(|| jobs.publish(&1))?;
    jobs.publish(&2)?;
    let seen = Mutex::new(Vec::new());

    let worker = jobs.worker().concurrency(2).shutdown_on(emptied(jobs.queue().clone()), PATIENCE);
    let handled = worker.run(async |number, _| {
        tokio::task::yield_now().await;
        seen.lock().unwrap().push((number, TraceContext::current()));
        if number == 1 { jobs.publish_async(&3).await } else { Ok(()) }
    });
    handled.await?;

    let mut seen = seen.into_inner().unwrap();
    seen.sort_by_key(|(number, _)| *number);
    assert_eq!(seen, [(1, Some(trace.clone())), (2, None), (3, Some(trace))]);
    Ok(())
}

#[tokio::test]
async fn a_long_run_of_publishes_or_deliveries_lets_other_tasks_in() -> Test {
    let jobs = Engine::in_memory().queue("jobs").declare()?;

    let other = tokio::spawn(async {});
    for _ in 0..200 {
        jobs.publish_async("job").await?;
    }
    assert!(other.is_finished());

    let (mut worker, other) = (jobs.consumer().start()?, tokio::spawn(async {}));
    for _ in 0..200 {
        worker.recv_async().await?.ack();
    }
    assert!(other.is_finished());
    Ok(())
}

#[tokio::test]
async fn a_whole_life_can_be_spawned_with_no_call_that_parks() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let life = tokio::spawn(async move {
        let engine = reached(Engine::open_async(folder.path()).await?);
        let all = engine.exchange("all", ExchangeKind::Fanout).declare_async().await?;
        let jobs = engine.queue("jobs").declare_or_update_async().await?;
        all.bind_async(&jobs, "").await?;
        engine.find_exchange_async("all").await?.publish_timeout_async("", "1", PATIENCE).await?;
        engine.find_queue_async("jobs").await?.publish_batch_async(["2", "3"]).await?;
        jobs.get_async().await?.unwrap().ack_confirmed_async().await?;
        assert_eq!((jobs.counts_async().await?.ready, jobs.purge_async().await?), (2, 2));

        let (stop, stopped) = oneshot::channel::<()>();
        let worker = jobs.worker().count_crashes(true).shutdown_on(stopped, PATIENCE);
        let server = tokio::spawn(worker.run(|request, job| async move {
            job.extend_timeout(SECOND).await?;
            let delivery = job.take_delivery().unwrap();
            delivery.reply_async(request.body()).await.map(|()| delivery.ack())
        }));
        assert_eq!(jobs.request_async("echo", PATIENCE).await?.body(), b"echo");
        assert_eq!(all.request_async("", "echo", PATIENCE).await?.body(), b"echo");
        drop(stop);
        server.await.unwrap()?;

        jobs.consumer().start_async().await?.cancel_async().await;
        all.unbind_async(&jobs, "").await?;
        all.delete_if_unused_async().await?;
        jobs.delete_if_empty_async().await?;
        engine.flush_async().await?;
        engine.close_async().await
    });
    life.await.unwrap()
}

#[tokio::test]
async fn a_recurring_job_on_a_closed_queue_runs_once_more_and_then_the_worker_ends() -> Test {
    let engine = Engine::in_memory();
    let chores = engine.queue("chores").declare()?;
    chores.publish("sweep")?;
    let mut earlier = engine.transaction();
    earlier.publish(&chores, "late")?;
    chores.close()?;
    let runs = AtomicU32::new(0);

    let working = chores.worker().run(async |_, job| {
        if runs.fetch_add(1, Relaxed) == 0 {
            assert_eq!(kind(job.repeat_after(MS).await), ErrorKind::Closed);
        }
        Ok::<(), Error>(())
    });
    working.await?;

    assert_eq!((runs.load(Relaxed), chores.totals()?.acked), (1, 1));
    assert_eq!(kind(earlier.commit()), ErrorKind::Closed);
    Ok(())
}

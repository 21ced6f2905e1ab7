//! The async side, under Tokio and under an executor that is no more than a parked thread.

use std::thread;

use futures::executor::block_on;
use futures::stream::FusedStream;
use futures::{FutureExt, StreamExt};
use leveret::{ExchangeKind, Overflow};

use crate::*;

const COUNT: u32 = 5000;

async fn publish_all(jobs: Queue) {
    for number in 0..COUNT {
        jobs.publish_async(number.to_le_bytes()).await.unwrap();
    }
}

async fn receive_all(mut worker: Consumer) {
    for expected in 0..COUNT {
        let job = worker.next().await.unwrap().unwrap();
        assert_eq!(number(job.body()), expected);
        job.ack();
    }
}

#[test]
fn a_stream_gets_everything_in_order_under_a_bare_executor() -> Test {
    let jobs = plain_queue();
    let worker = jobs.consumer().prefetch(4).start()?;

    let publisher = thread::spawn(|| block_on(publish_all(jobs)));

    block_on(receive_all(worker));
    publisher.join().unwrap();
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stream_gets_everything_in_order_under_tokio() -> Test {
    let jobs = plain_queue();
    let worker = tokio::spawn(receive_all(jobs.consumer().prefetch(4).start()?));

    tokio::spawn(publish_all(jobs)).await.unwrap();

    worker.await.unwrap();
    Ok(())
}

#[tokio::test]
async fn a_waiting_stream_gives_the_error_that_ends_it_once() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().start()?;
    let waiting = tokio::spawn(async move {
        let items: Vec<_> = worker.by_ref().map(kind).collect().await;
        (items, worker.is_terminated())
    });
    tokio::task::yield_now().await;

    jobs.delete()?;

    assert_eq!(waiting.await.unwrap(), (vec![ErrorKind::Deleted], true));
    Ok(())
}

#[test]
fn a_receive_that_is_given_up_loses_nothing() -> Test {
    let jobs = plain_queue();
    let mut worker = jobs.consumer().start()?;

    assert!(worker.recv_async().now_or_never().is_none());
    jobs.publish("job")?;

    assert!(!block_on(worker.recv_async())?.is_redelivered());
    Ok(())
}

#[tokio::test]
async fn every_async_call_can_be_spawned_and_reports_a_full_queue() -> Test {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(folder.path())?;
    let jobs = engine.queue("jobs").max_length(4).overflow(Overflow::RejectPublish).declare()?;
    let all = engine.exchange("all", ExchangeKind::Fanout).declare()?;
    all.bind(&jobs, "")?;

    let task = tokio::spawn(async move {
        for expected in [Ok(()), Err(ErrorKind::QueueFull)] {
            let mut transaction = engine.transaction();
            transaction.publish(&jobs, "committed")?;
            let outcomes = [
                jobs.publish_async("straight").await,
                jobs.publish_confirmed("confirmed").await,
                all.publish_async("", "routed").await.map(drop),
                transaction.commit_async().await,
            ];
            assert_eq!(outcomes.map(|outcome| outcome.map_err(|error| error.kind())), [expected; 4]);
        }
        Ok(())
    });

    task.await.unwrap()
}

#[test]
fn a_task_that_only_fetches_confirms_commits_or_searches_lets_others_run() -> Test {
    let engine = Engine::in_memory();
    let jobs = engine.queue("jobs").declare()?;
    let yields = |call: &dyn Fn() -> bool| (0..200).any(|_| !call());

    assert!(yields(&|| jobs.get_async().now_or_never().is_some()));
    assert!(yields(&|| jobs.publish_confirmed("job").now_or_never().is_some()));
    assert!(yields(&|| jobs.publish_batch_async(["job"; 20]).now_or_never().is_some()));
    assert!(yields(&|| engine.transaction().commit_async().now_or_never().is_some()));
    assert!(jobs.find_async(&leveret::Filter::new(), 0).now_or_never().is_none());
    Ok(())
}

#[tokio::test]
async fn a_callback_consumer_is_stopped_without_blocking_the_runtime() -> Test {
    let jobs = plain_queue();
    let ((began, has_begun), (finish, may_finish)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    let callback = jobs.consumer().spawn(move |job| {
        began.send(()).unwrap();
        may_finish.recv().map(|()| job.ack()).unwrap();
    })?;
    jobs.publish("job")?;
    has_begun.recv().unwrap();

    let (stopped, ()) =
        futures::future::join(callback.stop_async(), async { finish.send(()).unwrap() }).await;

    stopped.and(jobs.wait_until_empty(PATIENCE))
}

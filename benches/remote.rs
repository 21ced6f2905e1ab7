//! A remote engine beside `leveret perf` and lapin, on the `work` and `durable` workloads of one broker.
//!
//! All three keep the same number of messages in flight. The targets are ratios of long runs, so this benchmark does
//! without criterion. `--test` runs each for a moment and judges nothing.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::{BasicProperties, Connection, ConnectionProperties};
use leveret::{BoxError, Delivery, Engine, Message, Select};
use tokio::sync::Semaphore;

const BODY: [u8; 1024] = [7; 1024];
const LEAST_OF_PERF: f64 = 0.7;
const LEAST_OF_LAPIN: f64 = 3.0;

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    consumers: usize,
    prefetch: u16,
    window: usize,
    durable: bool,
}

const WORKLOADS: [Workload; 2] = [
    Workload { name: "work", consumers: 4, prefetch: 100, window: 5000, durable: false },
    Workload { name: "durable", consumers: 1, prefetch: 1000, window: 1000, durable: true },
];

struct Broker(Child);

impl Drop for Broker {
    fn drop(&mut self) {
        drop((self.0.kill(), self.0.wait()));
    }
}

fn leveret(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret"));
    command.args(line.split(' '));
    command
}

fn main() -> Result<ExitCode, BoxError> {
    let is_test = std::env::args().any(|argument| argument == "--test");
    let time = Duration::from_millis(if is_test { 200 } else { 5000 });
    let folder = tempfile::tempdir()?;
    let mut serve = leveret("serve --listen 127.0.0.1:0 --http off --threads 1 --data-dir");
    let mut broker = Broker(serve.arg(folder.path()).stderr(Stdio::piped()).spawn()?);
    let mut log = BufReader::new(broker.0.stderr.take().ok_or("no log")?).lines().map_while(Result::ok);
    let url_in = |line: String| line.split(' ').find(|word| word.starts_with("amqp://")).map(String::from);
    let url = log.find_map(url_in).ok_or("the broker did not start")?.replace("://", "://guest:guest@");
    std::thread::spawn(|| log.for_each(drop));

    let (runtime, mut is_met) = (tokio::runtime::Builder::new_multi_thread().enable_all().build()?, true);
    for workload in WORKLOADS {
        let (perf, remote) = (with_perf(&url, workload, time)?, with_engine(&url, workload, time)?);
        let lapin = runtime.block_on(with_lapin(&url, workload, time))?;
        let (name, of_perf, of_lapin) = (workload.name, remote / perf, remote / lapin);
        println!("{name}: leveret perf {perf:.0}/s, remote engine {remote:.0}/s, lapin {lapin:.0}/s");
        println!(
            "{name}: {of_perf:.2} of perf (target {LEAST_OF_PERF}), {of_lapin:.1} of lapin ({LEAST_OF_LAPIN})"
        );
        is_met &= is_test || (of_perf >= LEAST_OF_PERF && of_lapin >= LEAST_OF_LAPIN);
    }
    println!("{}", if is_met { "Success" } else { "A target was missed" });
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn with_perf(url: &str, workload: Workload, time: Duration) -> Result<f64, BoxError> {
    let (seconds, warmup) = (time.as_secs_f64(), time.as_secs_f64() / 5.0);
    let line = format!("perf {} --json --url {url} --seconds {seconds} --warmup {warmup}", workload.name);
    let report: serde_json::Value =
        serde_json::from_slice(&leveret(&line).stderr(Stdio::inherit()).output()?.stdout)?;
    Ok(report["messages_per_s"].as_f64().ok_or("perf gave no rate")?)
}

/// One thread publishes and consumes, as in `leveret perf`.
fn with_engine(url: &str, workload: Workload, time: Duration) -> Result<f64, BoxError> {
    let engine = Engine::connect(url)?;
    let jobs = engine.queue("").durable(workload.durable).declare()?;
    let start = |_| jobs.consumer().prefetch(workload.prefetch.into()).start();
    let mut workers = Select::new((0..workload.consumers).map(start).collect::<Result<Vec<_>, _>>()?);
    let message = Message::builder(BODY).persistent(workload.durable).build()?;
    let (started, mut done, mut batch) = (Instant::now(), 0, Vec::new());
    (0..workload.window).try_for_each(|_| jobs.publish(message.clone()))?;
    while started.elapsed() < time {
        batch.push(workers.recv()?);
        batch.extend(std::iter::from_fn(|| workers.recv_timeout(Duration::ZERO).ok()).take(99));
        let count = batch.len();
        Delivery::ack_all(batch.drain(..));
        jobs.publish_batch(std::iter::repeat_n(message.clone(), count))?;
        done += count;
    }
    // Every message is confirmed, with or without a receipt, and this waits for the last of them.
    engine.flush()?;
    let rate = done as f64 / started.elapsed().as_secs_f64();
    jobs.delete()?;
    Ok(rate)
}

async fn with_lapin(url: &str, workload: Workload, time: Duration) -> Result<f64, BoxError> {
    let connect = || Connection::connect(url, ConnectionProperties::default());
    let (publishing, consuming) = (connect().await?, connect().await?);
    let (channel, queue) = (publishing.create_channel().await?, workload.name);
    let options = QueueDeclareOptions { durable: workload.durable, ..QueueDeclareOptions::default() };
    channel.queue_declare(queue.into(), options, Default::default()).await?;
    let (window, mut tasks) = (Arc::new(Semaphore::new(workload.window)), Vec::new());
    for _ in 0..workload.consumers {
        let (channel, window) = (consuming.create_channel().await?, Arc::clone(&window));
        channel.basic_qos(workload.prefetch, Default::default()).await?;
        let mut consumer =
            channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?;
        tasks.push(tokio::spawn(async move {
            let _open = channel;
            while let Some(Ok(delivery)) = consumer.next().await {
                drop(delivery.ack(BasicAckOptions::default()).await);
                window.add_permits(1);
            }
        }));
    }
    if workload.durable {
        channel.confirm_select(Default::default()).await?;
    }
    let properties = BasicProperties::default().with_delivery_mode(1 + u8::from(workload.durable));
    let (started, mut sent, mut confirms) = (Instant::now(), 0, std::collections::VecDeque::new());
    while started.elapsed() < time {
        window.acquire().await?.forget();
        let publish =
            channel.basic_publish("".into(), queue.into(), Default::default(), &BODY, properties.clone());
        confirms.push_back(publish.await?);
        if confirms.len() > workload.window {
            confirms.pop_front().ok_or("no confirm")?.await?;
        }
        sent += 1;
    }
    let done = sent + window.available_permits() - workload.window;
    let rate = done as f64 / started.elapsed().as_secs_f64();
    tasks.iter().for_each(tokio::task::JoinHandle::abort);
    channel.queue_delete(queue.into(), Default::default()).await?;
    Ok(rate)
}

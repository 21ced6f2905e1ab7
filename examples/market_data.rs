//! A market-data pipeline that passes Rust values between threads, and winds down from its source.
//!
//! A feed publishes ticks by symbol. A pricer waits on two queues at once, and answers requests for the last price.
//! A recorder takes every tick in batches. Both queues are bounded, so the slower of the two sets the feed's pace.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use leveret::{Consumer, Delivery, Engine, Error, ErrorKind, ExchangeKind, Message, Select};

const TICKS: u64 = 3000;
const SYMBOLS: [&str; 3] = ["fx.eurusd", "fx.usdjpy", "metal.gold"];
const PATIENCE: Duration = Duration::from_secs(60);

struct Tick {
    symbol: &'static str,
    price: u64,
}

/// Runs the example.
pub fn main() -> Result<(), Error> {
    let engine = Engine::in_memory();
    let ticks = engine.exchange("ticks", ExchangeKind::Topic).declare()?;
    let currencies = engine.queue("currencies").max_length(256).declare()?;
    let tape = engine.queue("tape").max_length(1024).declare()?;
    let questions = engine.queue("questions").declare()?;
    ticks.bind(&currencies, "fx.*")?;
    ticks.bind(&tape, "#")?;

    let inputs = Select::new([currencies.consumer().start()?, questions.consumer().start()?]);
    let pricer = thread::spawn(|| price(inputs));
    let recording = tape.consumer().prefetch(512).start()?;
    let recorder = thread::spawn(|| record(recording));

    for (price, symbol) in (0..TICKS).zip(SYMBOLS.into_iter().cycle()) {
        ticks.publish_timeout(symbol, Message::from_value(Tick { symbol, price }), PATIENCE)?;
    }
    currencies.wait_until_empty(PATIENCE)?;
    let answer = questions.request("fx.usdjpy", PATIENCE)?;
    println!("the last price of fx.usdjpy is {:?}", answer.value::<Option<u64>>());
    assert_eq!(answer.value(), Some(&Some(TICKS - 2)));

    // With these gone nothing more can come, so each stage ends once it has done its work.
    drop((engine, ticks, currencies, tape, questions));
    pricer.join().expect("the pricer has panicked")?;
    assert_eq!(recorder.join().expect("the recorder has panicked"), TICKS);
    Ok(())
}

fn price(mut inputs: Select) -> Result<(), Error> {
    let mut last_prices: HashMap<&[u8], u64> = HashMap::new();
    loop {
        let delivery = match inputs.recv() {
            Err(error) if error.kind() == ErrorKind::Drained => return Ok(()),
            next => next?,
        };
        if delivery.queue() == "questions" {
            delivery.reply(Message::from_value(last_prices.get(delivery.body()).copied()))?;
        } else if let Some(tick) = delivery.value::<Tick>() {
            last_prices.insert(tick.symbol.as_bytes(), tick.price);
        }
        delivery.ack();
    }
}

/// Returns how many ticks there were.
fn record(mut tape: Consumer) -> u64 {
    let (mut batch, mut count) = (Vec::new(), 0);
    while let Ok(received) = tape.recv_many(&mut batch, 256) {
        count += received as u64;
        Delivery::ack_all(batch.drain(..));
    }
    count
}

//! Runs the examples, which check themselves.

#[path = "../../examples/async_workers.rs"]
mod async_workers;
#[path = "../../examples/consumer_timeout.rs"]
mod consumer_timeout;
#[path = "../../examples/deduplication.rs"]
mod deduplication;
#[path = "../../examples/delay.rs"]
mod delay;
#[path = "../../examples/deliver_at.rs"]
mod deliver_at;
#[path = "../../examples/fairness.rs"]
mod fairness;
#[path = "../../examples/key_concurrency.rs"]
mod key_concurrency;
#[path = "../../examples/latest_value.rs"]
mod latest_value;
#[path = "../../examples/market_data.rs"]
mod market_data;
#[path = "../../examples/order_by_key.rs"]
mod order_by_key;
#[path = "../../examples/pause.rs"]
mod pause;
#[path = "../../examples/peek.rs"]
mod peek;
#[path = "../../examples/publish_subscribe.rs"]
mod publish_subscribe;
#[path = "../../examples/rate_limit.rs"]
mod rate_limit;
#[path = "../../examples/redrive.rs"]
mod redrive;
#[path = "../../examples/retry.rs"]
mod retry;
#[path = "../../examples/stream.rs"]
mod stream;
#[path = "../../examples/work_queue.rs"]
mod work_queue;

macro_rules! run {
    ($($test:ident: $example:ident,)*) => {$(
        #[test]
        fn $test() -> crate::Test {
            $example::main()
        }
    )*};
}

run! {
    the_async_workers_example_runs: async_workers,
    the_consumer_timeout_example_runs: consumer_timeout,
    the_deduplication_example_runs: deduplication,
    the_delay_example_runs: delay,
    the_deliver_at_example_runs: deliver_at,
    the_fairness_example_runs: fairness,
    the_key_concurrency_example_runs: key_concurrency,
    the_latest_value_example_runs: latest_value,
    the_market_data_example_runs: market_data,
    the_order_by_key_example_runs: order_by_key,
    the_pause_example_runs: pause,
    the_peek_example_runs: peek,
    the_publish_subscribe_example_runs: publish_subscribe,
    the_rate_limit_example_runs: rate_limit,
    the_redrive_example_runs: redrive,
    the_retry_example_runs: retry,
    the_stream_example_runs: stream,
    the_work_queue_example_runs: work_queue,
}

//! Runs the examples, which check themselves.

#[path = "../../examples/async_workers.rs"]
mod async_workers;
#[path = "../../examples/consumer_timeout.rs"]
mod consumer_timeout;
#[path = "../../examples/deduplication.rs"]
mod deduplication;
#[path = "../../examples/delay.rs"]
mod delay;
#[path = "../../examples/order_by_key.rs"]
mod order_by_key;
#[path = "../../examples/peek.rs"]
mod peek;
#[path = "../../examples/publish_subscribe.rs"]
mod publish_subscribe;
#[path = "../../examples/retry.rs"]
mod retry;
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
    the_order_by_key_example_runs: order_by_key,
    the_peek_example_runs: peek,
    the_publish_subscribe_example_runs: publish_subscribe,
    the_retry_example_runs: retry,
    the_work_queue_example_runs: work_queue,
}

//! The versions that the API reports.

pub(super) use crate::amqp::RABBITMQ_VERSION;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

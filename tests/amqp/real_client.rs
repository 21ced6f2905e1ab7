//! The main flows through lapin, with messages crossing between AMQP and the library.

use futures::StreamExt;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicGetOptions, BasicPublishOptions, BasicQosOptions,
    BasicRejectOptions, ConfirmSelectOptions, QueueBindOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, Consumer, PublisherConfirm};
use leveret::Message;

use crate::Broker;

type Test = Result<(), Box<dyn std::error::Error>>;

async fn connect(broker: &Broker) -> lapin::Result<(Connection, Channel)> {
    let url = format!("amqp://guest:guest@{}", broker.server.local_addr());
    let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

async fn publish(
    channel: &Channel,
    (exchange, key): (&str, &str),
    body: &str,
    properties: BasicProperties,
) -> lapin::Result<PublisherConfirm> {
    let options = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
    channel.basic_publish(exchange.into(), key.into(), options, body.as_bytes(), properties).await
}

async fn consume(channel: &Channel, queue: &str) -> lapin::Result<Consumer> {
    channel
        .basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), FieldTable::default())
        .await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_message_from_amqp_reaches_the_library_with_its_route_and_properties() -> Test {
    let broker = Broker::new();
    let (connection, channel) = connect(&broker).await?;
    channel.queue_declare("jobs".into(), QueueDeclareOptions::default(), FieldTable::default()).await?;
    let (options, arguments) = (QueueBindOptions::default(), FieldTable::default());
    channel.queue_bind("jobs".into(), "amq.topic".into(), "image.*".into(), options, arguments).await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    let mut headers = FieldTable::default();
    headers.insert("width".into(), AMQPValue::LongInt(640));
    let properties = BasicProperties::default().with_content_type("image/png".into()).with_headers(headers);

    let routed = publish(&channel, ("amq.topic", "image.resize"), "42.png", properties).await?.await?;
    let lost = publish(&channel, ("amq.topic", "sound"), "42.ogg", BasicProperties::default()).await?.await?;

    assert!(routed.is_ack() && routed.take_message().is_none());
    assert_eq!(lost.take_message().map(|returned| returned.reply_code), Some(312));
    let delivery = broker.engine.find_queue("jobs")?.get()?.unwrap();
    assert_eq!((delivery.exchange(), &*delivery.routing_key()), ("amq.topic", "image.resize"));
    assert_eq!((delivery.body(), delivery.message().content_type()), (&b"42.png"[..], Some("image/png")));
    assert_eq!(delivery.message().header("width"), Some(640.into()));
    Ok(connection.close(200, "done".into()).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_message_from_the_library_reaches_amqp_and_comes_back_when_rejected() -> Test {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").declare()?;
    jobs.publish(Message::builder("42.png").correlation_id("7").header("retry", true).build()?)?;
    let (connection, channel) = connect(&broker).await?;

    let delivery = channel.basic_get("jobs".into(), BasicGetOptions::default()).await?.unwrap().delivery;
    assert_eq!((&delivery.data[..], delivery.routing_key.as_str()), (&b"42.png"[..], "jobs"));
    assert_eq!(delivery.properties.correlation_id(), &Some("7".into()));
    let headers = delivery.properties.headers().clone().unwrap();
    assert_eq!(headers.inner().get("retry"), Some(&AMQPValue::Boolean(true)));
    delivery.reject(BasicRejectOptions { requeue: true }).await?;

    assert!(jobs.consumer().start()?.recv_async().await?.is_redelivered());
    Ok(connection.close(200, "done".into()).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn workers_on_both_sides_share_what_publishers_on_both_sides_send() -> Test {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").declare()?;
    let (connection, channel) = connect(&broker).await?;
    channel.basic_qos(10, BasicQosOptions::default()).await?;
    channel.confirm_select(ConfirmSelectOptions::default()).await?;
    let (mut inside, mut outside) = (jobs.consumer().start()?, consume(&channel, "jobs").await?);

    for round in 0..50 {
        let (first, second) = (format!("{round}a"), format!("{round}b"));
        let (local, remote) = if round % 2 == 0 { (&first, &second) } else { (&second, &first) };
        for body in [&first, &second] {
            if body == local {
                jobs.publish(local.as_str())?;
            } else {
                publish(&channel, ("", "jobs"), remote, BasicProperties::default()).await?.await?;
            }
        }
        let (near, far) = (inside.recv_async().await?, outside.next().await.unwrap()?);
        assert_eq!((near.body(), &far.data[..]), (first.as_bytes(), second.as_bytes()));
        near.ack();
        far.ack(BasicAckOptions::default()).await?;
    }
    Ok(connection.close(200, "done".into()).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_what_is_committed_arrives() -> Test {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").declare()?;
    let (connection, channel) = connect(&broker).await?;
    channel.tx_select().await?;
    publish(&channel, ("", "jobs"), "undone", BasicProperties::default()).await?;
    channel.tx_rollback().await?;
    publish(&channel, ("", "jobs"), "done", BasicProperties::default()).await?;
    channel.tx_commit().await?;

    assert_eq!(jobs.peek(0, 9)?.iter().map(|message| message.body()).collect::<Vec<_>>(), [b"done"]);
    Ok(connection.close(200, "done".into()).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_delete_in_the_library_ends_a_consumer_and_a_later_one_is_told_why() -> Test {
    let broker = Broker::new();
    let jobs = broker.engine.queue("jobs").declare()?;
    let (connection, channel) = connect(&broker).await?;
    let mut consumer = consume(&channel, "jobs").await?;

    jobs.delete()?;

    assert!(consumer.next().await.is_none());
    let refusal = consume(&channel, "jobs").await.unwrap_err().to_string();
    assert!(refusal.contains("NOT_FOUND - no queue 'jobs' in vhost '/'"), "{refusal}");
    Ok(connection.close(200, "done".into()).await?)
}

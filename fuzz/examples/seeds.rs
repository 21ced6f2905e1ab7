//! Writes the inputs that each target starts from: `cargo run --example seeds`, in this folder.

use std::fs;
use std::path::Path;

use leveret::internals::{Method, TableBytes, put_content, put_heartbeat, table};
use leveret::{Table, Value};

fn main() -> std::io::Result<()> {
    for (target, seeds) in [
        ("connection", connections()),
        ("frame", frames()),
        ("peers", peers()),
        ("recovery", recoveries()),
        ("table", tables()),
        ("topic", topics()),
    ] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
        fs::create_dir_all(&folder)?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(folder.join(format!("seed-{number}")), seed)?;
        }
    }
    Ok(())
}

/// A call for a node's status, an append of one round, and the changes of a round: a new scope and a Put.
fn peers() -> Vec<Vec<u8>> {
    let framed = |content: &[u8]| [&(content.len() as u32).to_be_bytes(), content].concat();
    let scope = 7u64.to_be_bytes();
    let changes = [
        framed(&[&[2], &scope[..]].concat()),
        framed(&[&[4], &scope[..], &framed(b"key"), b"value"].concat()),
    ]
    .concat();
    let append =
        [&[2, 3, 1, 1, 2, 3, 3, 1, 2, 3, 4, 1, 1, 5, 0, 6, 7, 8, 0, changes.len() as u8], &changes[..], &[0]]
            .concat();
    vec![framed(&[0, 1, 5, 9]), framed(&append), changes]
}

/// Short sessions on the channel 1, which between them use most of a client's methods.
fn connections() -> Vec<Vec<u8>> {
    use Method::*;
    let on = |channel: u8, method: Method<'_>| {
        let mut frame = Vec::new();
        method.encode(0, &mut frame);
        let content: &[u8] = if method.has_content() { &[channel << 3 | 5, 3, 0x10, 0, 2] } else { &[] };
        [&[channel << 3, frame.len() as u8 - 8], &frame[7..frame.len() - 1], content].concat()
    };
    let (q, no_wait, none) = (b"q", false, TableBytes(&[]));
    let (reply_code, reply_text, class_id, method_id) = (200, b"", 0, 0);
    let close = ChannelClose { reply_code, reply_text, class_id, method_id };
    let publish =
        |exchange, routing_key| BasicPublish { exchange, routing_key, mandatory: true, immediate: false };
    let get = |queue| BasicGet { queue, no_ack: false };
    let consume = |queue, arguments| BasicConsume {
        queue,
        consumer_tag: b"c",
        no_local: false,
        no_ack: false,
        exclusive: false,
        no_wait,
        arguments,
    };
    let declare = |exclusive, arguments| QueueDeclare {
        queue: b"r",
        passive: false,
        durable: false,
        exclusive,
        auto_delete: false,
        no_wait,
        arguments,
    };
    let (exchange, routing_key, arguments) = (b"e", b"#", none);
    let rules = Table::new()
        .with("x-message-ttl", 50_u8)
        .with("x-max-length", 1_u8)
        .with("x-overflow", "reject-publish")
        .with("x-delayed-retry-min", 9_u8)
        .with("x-dead-letter-exchange", "")
        .with("x-dead-letter-routing-key", "q");
    let (rules, timeout) =
        (table::encode(&rules), table::encode(&Table::new().with("x-consumer-timeout", 50_u8)));
    let sessions: [&[Method<'_>]; 6] = [
        &[
            BasicQos { prefetch_size: 0, prefetch_count: 2, global: true },
            consume(q, none),
            BasicAck { delivery_tag: 1, multiple: false },
            ChannelFlow { active: false },
            BasicNack { delivery_tag: 3, multiple: true, requeue: true },
            ChannelFlow { active: true },
            BasicRecover { requeue: false },
            BasicCancel { consumer_tag: b"c", no_wait },
        ],
        &[
            TxSelect,
            get(q),
            BasicReject { delivery_tag: 1, requeue: true },
            publish(b"", q),
            TxRollback,
            publish(b"", b"r"),
            TxCommit,
        ],
        &[
            declare(false, TableBytes(&rules)),
            ConfirmSelect { no_wait },
            publish(b"", b"r"),
            publish(b"", b"r"),
            get(b"r"),
            consume(q, TableBytes(&timeout)),
        ],
        &[
            ExchangeDeclare {
                exchange,
                kind: b"topic",
                passive: false,
                durable: false,
                auto_delete: true,
                internal: false,
                no_wait,
                arguments,
            },
            declare(true, none),
            QueueBind { queue: b"r", exchange, routing_key, no_wait, arguments },
            ExchangeBind { destination: exchange, source: b"amq.topic", routing_key, no_wait, arguments },
            publish(exchange, q),
            ExchangeUnbind { destination: exchange, source: b"amq.topic", routing_key, no_wait, arguments },
            QueueUnbind { queue: b"r", exchange, routing_key, arguments },
            ExchangeDelete { exchange, if_unused: false, no_wait },
        ],
        &[
            get(q),
            QueuePurge { queue: q, no_wait },
            consume(q, none),
            QueueDelete { queue: q, if_unused: false, if_empty: false, no_wait },
        ],
        &[get(q), get(b"missing"), ChannelCloseOk, ChannelOpen],
    ];
    let start = [
        on(0, ConnectionTuneOk { channel_max: 2, frame_max: 4096, heartbeat: 2 }),
        on(0, ConnectionOpen { virtual_host: b"/" }),
        on(1, ChannelOpen),
        on(2, ChannelOpen),
    ];
    let end = [
        vec![6, 1, 10],
        on(1, close),
        on(0, ConnectionClose { reply_code, reply_text, class_id, method_id }),
    ];
    let session = |methods: &[Method<'_>]| {
        [start.concat(), methods.iter().flat_map(|method| on(1, *method)).collect(), end.concat()].concat()
    };
    sessions.map(session).into()
}

/// A message, a declaration, and for each class all of its methods with their fields zero.
fn frames() -> Vec<Vec<u8>> {
    let headers = &tables()[0];
    let properties = [b"\xb0\0\x04text", &(headers.len() as u32).to_be_bytes()[..], headers, &[2]].concat();
    let mut message = vec![1];
    Method::BasicPublish { exchange: b"logs", routing_key: b"a.b", mandatory: true, immediate: false }
        .encode(1, &mut message);
    put_content(&mut message, 1, &properties, b"a body in three frames", 16);
    put_heartbeat(&mut message);

    let (mut bind, arguments) = (vec![2], TableBytes(headers));
    Method::QueueBind { queue: b"q", exchange: b"e", routing_key: b"#", no_wait: false, arguments }
        .encode(2, &mut bind);

    let classes = [10, 20, 30, 40, 50, 60, 85, 90].map(|class| {
        let mut out = vec![class];
        for (id, length) in (0..=120).flat_map(|id| (0..20).map(move |length| (id, length))) {
            if let Ok(method) = Method::parse(&[&[0, class, 0, id][..], &vec![0; length]].concat()) {
                method.encode(1, &mut out);
            }
        }
        out
    });
    [message, bind].into_iter().chain(classes).collect()
}

/// Every kind of change, and enough bytes for a checkpoint. Each ends in a clean stop and in a crash.
fn recoveries() -> Vec<Vec<u8>> {
    let (create, end) = ([0; 4], [9, 0, 0, 0]);
    let kinds: Vec<[u8; 4]> = (0..9).flat_map(|kind| [create, [kind, 1, 3, kind], end]).collect();
    let (large, remove) = ([4, 1, 250, 0], [6, 1, 2, 0x80]);
    let long: Vec<[u8; 4]> = [&[create][..], &[large, end].repeat(10), &[remove, end, large]].concat();
    let harmed: Vec<[u8; 4]> = [&kinds[..], &[[11, 0, 8, 50]]].concat();
    let stops = |steps: Vec<[u8; 4]>| [0, 1].map(|stop| [&[stop], steps.as_flattened()].concat());
    [kinds, long, harmed].into_iter().flat_map(stops).collect()
}

fn tables() -> Vec<Vec<u8>> {
    let flat = Table::new().with("s", "text").with("t", true).with("n", 7).with("v", Value::Void);
    let numbers = Table::new()
        .with("i", vec![1_i8.into(), 2_u8.into(), 3_i16.into(), 4_u16.into(), 5_u32.into(), 6_i64.into()])
        .with("f", vec![1.5_f32.into(), 2.5_f64.into(), Value::Decimal { scale: 2, digits: 314 }])
        .with("T", Value::Timestamp(7))
        .with("x", Value::Bytes(vec![0, 255]));
    let deepest = (0..64).fold(Table::new(), |inner, _| Table::new().with("", inner));
    [&flat, &numbers, &Table::new().with("F", flat.clone()), &deepest].map(table::encode).into()
}

fn topics() -> Vec<Vec<u8>> {
    ["+a.*.c.#\n+#\na.b.c\n-#\na.b", "+\n+*\n+*.*\n\n.\na", "+#.a.#.b\n+a.b\nc.a.c.c.b\n-a.b\nb.a"]
        .map(Vec::from)
        .into()
}

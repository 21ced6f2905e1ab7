//! The floor: a thread that moves a workload's bytes between its sockets, and does nothing else.
//!
//! The publisher sends it finished deliveries, all of one length, so it parses nothing, routes nothing
//! and keeps no queue. The consumers check them as they would a broker's. No broker on one core can be
//! expected to do better, as seen by this load generator.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use super::load::{CONSUMER_TAG, Load, Publisher};
use super::loopback::{self, End, cannot_start};
use super::process::{self, Process};
use super::topology;
use super::workload::Spec;
use crate::amqp::codec::{Frame, Method, put_content};
use crate::cli::client::{BufferedSocket, Connection, MAX_FRAME_BYTES, poll_sockets};
use crate::cli::terminal::TICK;
use crate::error::{Error, ErrorKind};
use crate::server::tls::Tls;

const COPY_BYTES: usize = 256 << 10;
const JOURNAL_BYTES: u64 = 32 << 20;
const ACK_BYTES: usize = 21;
/// The offset of the channel in a frame, and of the tag in a `basic.deliver` frame.
const CHANNEL_AT: usize = 1;
const TAG_AT: usize = 12 + CONSUMER_TAG.len();

pub(super) struct Relay {
    thread: JoinHandle<Result<(), Error>>,
    process: Option<Process>,
}

/// Starts the relay, which ends when the load is dropped.
pub(super) fn start(
    spec: &Spec,
    folder: &Path,
    cpu: Option<u16>,
    tls: Option<&Tls>,
) -> Result<(Load, Relay), Error> {
    let (mut clients, mut servers) = (Vec::new(), Vec::new());
    for _ in 0..=spec.connections {
        let (client, server) = loopback::connect(tls)?;
        clients.push(Connection::over(client, "the floor".into()));
        servers.push(server);
    }
    let name = topology::unique_name() + ".0";
    let ack_relay = spec.prefetch.map(|prefetch| AckRelay::new(spec, prefetch, &name));
    let journal = spec.durable.then(|| Journal::create(folder)).transpose()?;

    let (started, process) = mpsc::channel();
    let relay = move || {
        cpu.map_or(Ok(()), process::pin_this_thread)?;
        _ = started.send(Process::this_thread());
        match ack_relay {
            Some(ack_relay) => ack_relay.run(servers, journal),
            None => {
                copy(&mut servers);
                Ok(())
            }
        }
    };
    let thread = thread::Builder::new().name("leveret-floor".into()).spawn(relay).map_err(cannot_start)?;
    let mut load = Load::new(spec, Publisher { connection: clients.remove(0), name, is_relayed: true });
    load.add_consumers(clients);
    Ok((load, Relay { thread, process: process.recv().ok().flatten() }))
}

impl Relay {
    pub(super) fn process(&self) -> Option<Process> {
        self.process.clone()
    }

    pub(super) fn join(self) -> Result<(), Error> {
        self.thread.join().unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "the floor panicked")))
    }
}

/// The relay for consumers that do not ack: writes whatever the first socket brings to each of the others, until one closes.
fn copy(sockets: &mut [End]) {
    let Some((source, sinks)) = sockets.split_first_mut() else { return };
    let mut buffer = vec![0; COPY_BYTES];
    loop {
        match source.read(&mut buffer) {
            Ok(count @ 1..) if sinks.iter_mut().all(|sink| sink.write_all(&buffer[..count]).is_ok()) => {}
            // With TLS, only part of a record has come.
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            _ => return,
        }
    }
}

/// The relay for consumers that ack: sends one message for each ack, to the channel that the ack came from.
struct AckRelay {
    message_bytes: usize,
    /// Where each frame of a message begins.
    frames: Vec<usize>,
    /// The connection and channel of each message that may be sent.
    credits: VecDeque<(usize, u16)>,
    /// The last tag of each channel of each connection.
    tags: Vec<Vec<u64>>,
}

impl AckRelay {
    fn new(spec: &Spec, prefetch: u16, queue: &str) -> AckRelay {
        let (mut message, routing_key) = (Vec::new(), queue.as_bytes());
        let consumer_tag = CONSUMER_TAG;
        Method::BasicDeliver {
            consumer_tag,
            delivery_tag: 0,
            redelivered: false,
            exchange: b"",
            routing_key,
        }
        .encode(1, &mut message);
        put_content(&mut message, 1, spec.properties(), &vec![0; spec.body_bytes], MAX_FRAME_BYTES);
        let (mut frames, mut at) = (Vec::new(), 0);
        while let Ok(Some((_, used))) = Frame::parse(&message[at..], MAX_FRAME_BYTES) {
            frames.push(at);
            at += used;
        }
        let on_each_connection = |channel: u16| (0..spec.connections).map(move |sink| (sink, channel));
        let round: Vec<(usize, u16)> = (1..=spec.channels).flat_map(on_each_connection).collect();
        AckRelay {
            message_bytes: message.len(),
            frames,
            credits: round.repeat(prefetch.into()).into(),
            tags: vec![vec![0; usize::from(spec.channels) + 1]; spec.connections],
        }
    }

    /// The first socket is the publisher's. Runs until any of them closes.
    fn run(mut self, sockets: Vec<End>, mut journal: Option<Journal>) -> Result<(), Error> {
        for socket in &sockets {
            rustix::io::ioctl_fionbio(socket, true).map_err(|cause| cannot_start(cause.into()))?;
        }
        let mut buffered: Vec<BufferedSocket> =
            sockets.into_iter().map(|socket| BufferedSocket::over(socket)).collect();
        // How much of the publisher's unconsumed input has been synced.
        let mut synced_bytes = 0;
        while buffered.iter().all(|socket| socket.failure().is_none()) {
            poll_sockets(&mut buffered, TICK)?;
            let Some((source, sinks)) = buffered.split_first_mut() else { break };
            if let Some(journal) = &mut journal
                && source.buffers().0.len() > synced_bytes
            {
                // All that has been sent by now shares the sync.
                while source.fill() > 0 {}
                journal.commit(&source.buffers().0[synced_bytes..])?;
            }
            self.collect_acks(sinks);
            self.deliver(source, sinks);
            synced_bytes = source.buffers().0.len();
            source.paused = synced_bytes >= self.message_bytes;
        }
        Ok(())
    }

    fn collect_acks(&mut self, sinks: &mut [BufferedSocket]) {
        for (index, sink) in sinks.iter_mut().enumerate() {
            let acks = sink.buffers().0.as_chunks::<ACK_BYTES>().0;
            let channels = acks.iter().map(|ack| u16::from_be_bytes([ack[CHANNEL_AT], ack[CHANNEL_AT + 1]]));
            self.credits.extend(channels.map(|channel| (index, channel)));
            let used = size_of_val(acks);
            sink.consume(used);
        }
    }

    fn deliver(&mut self, source: &mut BufferedSocket, sinks: &mut [BufferedSocket]) {
        let messages = source.buffers().0.chunks_exact(self.message_bytes);
        let count = messages.len().min(self.credits.len());
        for (message, (sink, channel)) in messages.zip(self.credits.drain(..count)) {
            let out = sinks[sink].buffers().1;
            let start = out.len();
            out.extend_from_slice(message);
            for frame in &self.frames {
                out[start + frame + CHANNEL_AT..][..2].copy_from_slice(&channel.to_be_bytes());
            }
            let tag = &mut self.tags[sink][usize::from(channel)];
            *tag += 1;
            out[start + TAG_AT..][..8].copy_from_slice(&tag.to_be_bytes());
        }
        source.consume(count * self.message_bytes);
    }
}

/// A file that is written once and then overwritten in a circle, so a sync has no metadata to write.
struct Journal {
    file: File,
    position: u64,
}

impl Journal {
    fn create(folder: &Path) -> Result<Journal, Error> {
        let filled = tempfile::tempfile_in(folder).and_then(|mut file| {
            file.write_all(&vec![0; JOURNAL_BYTES as usize])?;
            file.sync_all().map(|()| Journal { file, position: JOURNAL_BYTES })
        });
        filled.map_err(|cause| {
            let text = format!("cannot write in {}: {cause}; set --floor-dir", folder.display());
            Error::new(ErrorKind::Io, text)
        })
    }

    fn commit(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let mut write = || {
            if self.position + bytes.len() as u64 > JOURNAL_BYTES {
                self.position = 0;
                self.file.rewind()?;
            }
            self.position += bytes.len() as u64;
            self.file.write_all(bytes)?;
            self.file.sync_data()
        };
        write().map_err(|cause| Error::io("the floor cannot write its file", &cause))
    }
}

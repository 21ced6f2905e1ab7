//! Standard input as message bodies. It is read on a thread of its own, so that heartbeats go on while
//! it is silent.

use std::io::{self, Read};
use std::sync::mpsc::{Receiver, sync_channel};

use encoding_rs::{DecoderResult, UTF_8};

use crate::cli::client::MAX_BODY_BYTES;
use crate::error::Error;

const READ_BYTES: usize = 64 << 10;

/// The bodies that one read completed.
pub(super) type Batch = Result<Vec<Vec<u8>>, Error>;

/// How the input is cut into bodies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// Text in UTF-8, or in what its byte-order mark says. A line ends in LF, CRLF or CR.
    Lines,
    /// Any bytes, cut at each LF.
    RawLines,
    /// One body.
    Whole,
}

/// A receiver that has `body` and nothing more.
pub(super) fn only(body: Vec<u8>) -> Receiver<Batch> {
    let (sender, receiver) = sync_channel(1);
    _ = sender.send(Ok(vec![body]));
    receiver
}

pub(super) fn read_stdin(format: Format) -> Result<Receiver<Batch>, Error> {
    let (sender, receiver) = sync_channel(1);
    let read = move || {
        let emit = |bodies| sender.send(Ok(bodies)).is_ok();
        let outcome = match format {
            Format::Whole => read_whole(io::stdin()).map(|body| _ = emit(vec![body])),
            _ => read_lines(io::stdin(), format, emit),
        };
        if let Err(cause) = outcome {
            _ = sender.send(Err(Error::io("cannot read standard input", &cause)));
        }
    };
    std::thread::Builder::new().spawn(read).map_err(|cause| Error::io("cannot start a thread", &cause))?;
    Ok(receiver)
}

fn read_whole(input: impl Read) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    input.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut body)?;
    check_size(&body).map(|()| body)
}

/// Gives `emit` the lines that each read completes, until it returns false. The lines before one that
/// is not text are still emitted.
fn read_lines(
    mut input: impl Read,
    format: Format,
    mut emit: impl FnMut(Vec<Vec<u8>>) -> bool,
) -> io::Result<()> {
    let mut decoder = UTF_8.new_decoder();
    let mut splitter = Splitter { ends_at_cr: format == Format::Lines, ..Splitter::default() };
    let mut buffer = vec![0; READ_BYTES];
    // A byte of input gives at most three of UTF-8, and the decoder may hold a few from the last read.
    let mut text = String::with_capacity(4 * READ_BYTES);
    loop {
        let bytes = match input.read(&mut buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
            count => &buffer[..count?],
        };
        let is_last = bytes.is_empty();
        let (good, is_malformed) = if format == Format::RawLines {
            (bytes, false)
        } else {
            text.clear();
            let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, is_last);
            // UTF-16 with no byte-order mark is valid UTF-8, with a NUL beside each ASCII letter.
            let end = text.find('\0').unwrap_or(text.len());
            (&text.as_bytes()[..end], end < text.len() || result != DecoderResult::InputEmpty)
        };
        let is_wanted = emit(splitter.split(good, is_last && !is_malformed));
        if is_malformed {
            return Err(io::Error::other(format!(
                "line {} is not text in {}; convert the input to UTF-8, or add --raw or --whole to send its bytes",
                splitter.ended_lines + 1,
                decoder.encoding().name(),
            )));
        }
        if is_last || !is_wanted {
            return Ok(());
        }
        check_size(&splitter.line)?;
    }
}

fn check_size(body: &[u8]) -> io::Result<()> {
    match body.len() {
        ..=MAX_BODY_BYTES => Ok(()),
        _ => Err(io::Error::other("a body is over the limit of 512 MiB")),
    }
}

/// Cuts bytes into lines, however the reads fall, and skips the blank ones.
#[derive(Default)]
struct Splitter {
    ends_at_cr: bool,
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    ended_lines: u64,
    /// Whether the last line ended in a CR, to which an LF may belong.
    is_after_cr: bool,
}

impl Splitter {
    fn split(&mut self, mut bytes: &[u8], is_last: bool) -> Vec<Vec<u8>> {
        let mut lines = Vec::new();
        while let Some(end) = bytes.iter().position(|&byte| byte == b'\n' || byte == b'\r' && self.ends_at_cr)
        {
            self.line.extend_from_slice(&bytes[..end]);
            let completes_crlf = self.is_after_cr && self.line.is_empty() && bytes[end] == b'\n';
            self.ended_lines += u64::from(!completes_crlf);
            self.is_after_cr = bytes[end] == b'\r';
            lines.push(std::mem::take(&mut self.line));
            bytes = &bytes[end + 1..];
        }
        self.line.extend_from_slice(bytes);
        if is_last {
            lines.push(std::mem::take(&mut self.line));
        }
        lines.retain(|line| !line.trim_ascii().is_empty());
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `bytes` in two pieces, cut at `cut`.
    fn lines(bytes: &[u8], cut: usize) -> (Vec<String>, Option<String>) {
        let mut lines = Vec::new();
        let outcome = read_lines(bytes[..cut].chain(&bytes[cut..]), Format::Lines, |bodies| {
            lines.extend(bodies.into_iter().map(|body| String::from_utf8(body).unwrap()));
            true
        });
        (lines, outcome.err().map(|cause| cause.to_string()))
    }

    #[test]
    fn lines_are_the_same_wherever_a_read_ends() {
        let text = "\u{feff}één\r\n\r\n🥕\rthree\n four";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            for cut in 0..=bytes.len() {
                assert_eq!(
                    lines(bytes, cut),
                    (["één", "🥕", "three", " four"].map(String::from).into(), None)
                );
            }
        }
    }

    #[test]
    fn the_first_line_that_is_not_text_is_named_and_no_part_of_it_is_sent() {
        for bytes in [&b"one\r\n\r\ncaf\xe9\r\nfour"[..], b"one\r\rcaf\xc3", b"one\n\nt\0w\0o\0"] {
            for cut in 0..=bytes.len() {
                let (lines, failure) = lines(bytes, cut);
                assert_eq!(lines, ["one"]);
                assert!(failure.unwrap().starts_with("line 3 is not text in UTF-8"));
            }
        }
    }
}

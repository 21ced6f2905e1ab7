//! Find, remove and redrive by condition, for a queue or a delaying exchange.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::consumers::channel_details;
use super::fetch::{COUNT, DEFAULT_PEEK_COUNT, MESSAGE_BYTES, Style, read_count};
use crate::engine::access::Right;
use crate::engine::queues::{Conditions, Field, MessageState, Queue};
use crate::engine::search::{Found, Purpose, Report, Search};
use crate::engine::topology::Vhost;
use crate::error::Error;
use crate::management::budget::Reservation;
use crate::management::call::Call;
use crate::management::failure::{Failure, OrMissing, Reply, to_json};
use crate::management::fields::{Fields, from_value, to_value};
use crate::management::json;
use crate::management::output::Output;
use crate::message::Value;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
const COMMON_KEYS: [&str; 3] = ["where", "states", "progress"];
/// The most entries in `where`, and the most values in one `any_of`.
const MAX_CONDITIONS: usize = 64;
const MAX_VALUES: usize = 1000;

/// What all three requests have.
struct Request {
    vhost: Arc<Vhost>,
    queue: Arc<Queue>,
    conditions: Conditions,
    is_dry_run: bool,
    shows_progress: bool,
}

/// A search that has ended, and the answer so far.
struct Outcome<'a> {
    report: Report,
    output: Output<'a>,
    _memory: Reservation,
}

pub async fn find(call: Call) -> Reply {
    let (request, limit, count_by, style) = {
        let (within, body) = (searched(&call)?, call.json().await?);
        let fields = Fields::of(&body)?;
        let request = Request::read(within, fields, &["count", "count_by", "encoding", "truncate"])?;
        let count_by = fields.text("count_by")?.map(Field::parse).transpose()?;
        (request, read_count(fields)?.unwrap_or(DEFAULT_PEEK_COUNT), count_by, Style::of(fields)?)
    };
    let (queue, is_counted) = (Arc::clone(&request.queue), count_by.is_some());
    let Outcome { report, mut output, _memory } =
        match request.run(&call, Purpose::Find { limit, count_by }).await {
            Ok(outcome) => outcome,
            Err(reply) => return reply,
        };
    let describe = |(value, count): &(Option<Value>, u64)| json::ValueCount {
        value: value.as_ref().map(from_value).unwrap_or_default(),
        count: *count,
    };
    let head = to_json(&json::Found {
        matched: report.matched,
        scanned: report.scanned,
        unacked_unseen: report.unacked_unseen,
        counts: is_counted.then(|| report.counts.iter().map(describe).collect()),
        counts_other: is_counted.then_some(report.counts_other),
        messages: Vec::new(),
    });
    const AFTER_MESSAGES: &[u8] = b"]}";
    output.write(&head[..head.len() - AFTER_MESSAGES.len()]).await?;
    for (index, found) in report.found.iter().enumerate() {
        output.write(if index > 0 { b"," } else { b"" }).await?;
        let details = json::FetchedMessage {
            message_count: report.matched - index as u64 - 1,
            state: Some(found.state.as_str().into()),
            holder: holder_of(&call, found),
            ..json::FetchedMessage::default()
        };
        style.write(&mut output, &queue, &found.entry, details).await?;
    }
    output.write(AFTER_MESSAGES).await?;
    output.finish().await
}

fn holder_of(call: &Call, found: &Found) -> Option<json::Holder> {
    let spec = found.holder.as_ref().map(|holder| &holder.spec);
    (found.state == MessageState::Unacked).then(|| json::Holder {
        consumer_tag: spec.map(|spec| spec.tag.to_string()),
        channel_details: spec.and_then(|spec| channel_details(&call.app, spec)),
    })
}

pub async fn remove(call: Call) -> Reply {
    let request = Request::read(searched(&call)?, Fields::of(&call.json().await?)?, &["dry_run"])?;
    request
        .answer(&call, Purpose::Remove, |it| {
            to_json(&json::Removed { matched: it.matched, scanned: it.scanned })
        })
        .await
}

pub async fn redrive(call: Call) -> Reply {
    let (request, to) = {
        let within = searched(&call)?;
        // A publish straight to a queue needs just this.
        call.user.check(&within.0, Right::Write, "exchange", "")?;
        let body = call.json().await?;
        let fields = Fields::of(&body)?;
        let request = Request::read(within, fields, &["dry_run", "to"])?;
        let find = |name: &str| request.vhost.find_queue(name).map(|declared| Arc::clone(&declared.queue));
        let to = fields.text("to")?.map(find).transpose()?;
        (request, to)
    };
    let describe = |Report { matched, scanned, taken, duplicates, stayed, .. }: Report| {
        let stayed = stayed.into_iter().map(|(reason, count)| json::Stayed { reason, count }).collect();
        to_json(&json::Redriven { matched, scanned, moved: taken, duplicates, stayed })
    };
    request.answer(&call, Purpose::Redrive(to), describe).await
}

/// The queue in the path, or the one in which the exchange in the path holds messages.
fn searched(call: &Call) -> Result<(Arc<Vhost>, Arc<Queue>), Failure> {
    if let Some(name) = call.param("queue") {
        let vhost = call.vhost_with(Right::Read, "queue", name)?;
        let queue = Arc::clone(&vhost.queue(name, None).or_missing()?.queue);
        return Ok((vhost, queue));
    }
    let name = call.exchange_named("exchange");
    let vhost = call.vhost_with(Right::Read, "exchange", name)?;
    let queue = vhost.holding_queue(&*vhost.exchange(name).or_missing()?)?;
    Ok((vhost, queue))
}

impl Request {
    /// A key that is misspelt must not widen what is removed, so any that is not known is refused.
    fn read(
        (vhost, queue): (Arc<Vhost>, Arc<Queue>),
        fields: Fields<'_>,
        own_keys: &[&str],
    ) -> Result<Request, Error> {
        let known = [&COMMON_KEYS, own_keys].concat();
        if let Some(key) = fields.keys().find(|key| !known.contains(key)) {
            return Err(Error::invalid(format!("'{key}' is not one of {}", known.join(", "))));
        }
        let mut conditions = fields.object("where")?.map(read_conditions).transpose()?.unwrap_or_default();
        if let Some(words) = fields.words("states")? {
            let state_of = |word: &String| MessageState::ALL.into_iter().find(|state| state.as_str() == word);
            let states = words.iter().map(state_of).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
            let expected = || Error::invalid("'states' must list some of ready, delayed and unacked");
            conditions.states = states.ok_or_else(expected)?;
            conditions.states.sort_unstable_by_key(|state| state.as_str());
            conditions.states.dedup();
        }
        let (is_dry_run, shows_progress) =
            (fields.flag("dry_run")? == Some(true), fields.flag("progress")? == Some(true));
        Ok(Request { vhost, queue, conditions, is_dry_run, shows_progress })
    }

    async fn answer(self, call: &Call, purpose: Purpose, describe: impl FnOnce(Report) -> Vec<u8>) -> Reply {
        match self.run(call, purpose).await {
            Ok(Outcome { report, mut output, .. }) => {
                output.write(&describe(report)).await?;
                output.finish().await
            }
            Err(reply) => reply,
        }
    }

    /// Runs the search. A failure comes as its whole reply, as that may have to follow lines of progress.
    async fn run(self, call: &Call, purpose: Purpose) -> Result<Outcome<'_>, Reply> {
        call.release_body();
        let mut output =
            call.output(if self.shows_progress { "application/x-ndjson" } else { "application/json" });
        match self.search(call, purpose, &mut output).await {
            Ok((report, _memory)) => Ok(Outcome { report, output, _memory }),
            Err(failure) => Err(output.fail(failure).await),
        }
    }

    /// With lines of progress, it stops once the client has gone.
    async fn search(
        self,
        call: &Call,
        purpose: Purpose,
        output: &mut Output<'_>,
    ) -> Result<(Report, Reservation), Failure> {
        let started = Search::start((&self.vhost, &self.queue), self.conditions, purpose, self.is_dry_run);
        let (mut search, mut shown) = (started.await.or_missing()?, Instant::now());
        let (mut memory, mut reserved_bytes) = (call.app.budget.reserve(0).await?, 0);
        while search.step().await? {
            let Report { scanned, total, matched, found_bytes, ref found, .. } = *search.report();
            let bytes = found_bytes as usize + found.len() * MESSAGE_BYTES;
            if bytes > reserved_bytes {
                drop(memory);
                reserved_bytes = bytes * 2;
                memory = call.app.budget.reserve(reserved_bytes).await?;
            }
            if self.shows_progress && shown.elapsed() >= PROGRESS_INTERVAL {
                let progress = Some(json::Progress { scanned, total: total.max(scanned), matched });
                output.write_line(&to_json(&json::ProgressLine { progress })).await?;
                shown = Instant::now();
            }
            tokio::task::yield_now().await;
        }
        Ok((search.finish().await?, memory))
    }
}

fn read_conditions(fields: Fields<'_>) -> Result<Conditions, Error> {
    if fields.keys().count() > MAX_CONDITIONS {
        return Err(Error::invalid(format!("'where' has more than {MAX_CONDITIONS} entries")));
    }
    let mut conditions = Conditions::default();
    for key in fields.keys() {
        let json =
            fields.get(key).ok_or_else(|| Error::invalid(format!("'{key}' in 'where' must not be null")))?;
        match key {
            "body_contains" => conditions.add_body_part(fields.needed(key)?.as_bytes()),
            "older_than_ms" => conditions.older_than_ms = fields.number(key, COUNT)?,
            _ => {
                let unknown = |_| {
                    format!("'{key}' in 'where' is not one of {}, body_contains, older_than_ms", Field::NAMES)
                };
                let field = Field::parse(key).map_err(unknown).map_err(Error::invalid)?;
                let values = match json.get("any_of").and_then(|values| values.as_array()) {
                    Some(values) if values.len() > MAX_VALUES => {
                        return Err(Error::invalid(format!("'{key}' has more than {MAX_VALUES} values")));
                    }
                    Some(values) => values,
                    None => std::slice::from_ref(json),
                };
                let values =
                    values.iter().map(|json| read_value(key, &field, json)).collect::<Result<_, _>>()?;
                conditions.fields.push((field, values));
            }
        }
    }
    Ok(conditions)
}

/// Any field but a header is text, which people also write as a number.
fn read_value(key: &str, field: &Field, json: &serde_json::Value) -> Result<Value, Error> {
    match field {
        _ if json.is_string() => to_value(json),
        Field::Header(_) => to_value(json),
        _ if json.is_number() => Ok(json.to_string().into()),
        _ => Err(Error::invalid(format!("'{key}' must be a string"))),
    }
}

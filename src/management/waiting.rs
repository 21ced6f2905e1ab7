//! Says in one sentence why a queue's messages are waiting.

use super::json::Waiting;
use crate::engine::Alarm;
use crate::engine::queues::{ConsumerState, Rules, Stats};
use crate::error::Error;

pub(super) fn why(stats: &Stats, rules: &Rules, ended: Option<&Error>, alarm: Option<Alarm>) -> Waiting {
    let (reason, text) = match ended {
        Some(error) => ("stopped", format!("The queue has stopped: {error}.")),
        None if stats.is_paused && stats.ready.count == 0 => ("held", "The queue is paused.".into()),
        None if stats.is_paused => {
            ("held", format!("{} because the queue is paused.", are_waiting(stats.ready.count)))
        }
        None => explain(stats, rules, alarm),
    };
    Waiting { reason: reason.into(), text }
}

fn explain(stats: &Stats, rules: &Rules, alarm: Option<Alarm>) -> (&'static str, String) {
    if stats.ready.count == 0 || stats.stream.is_some() {
        return match alarm {
            Some(alarm) => {
                ("alarm", format!("New messages wait with their publishers because the broker is {alarm}."))
            }
            None if stats.delayed > 0 => {
                ("delay", format!("{} for a delay to end.", are_waiting(stats.delayed)))
            }
            None if stats.stream.is_some() => {
                ("none", "A stream keeps its messages for every reader.".into())
            }
            None => ("none", "Nothing is waiting.".into()),
        };
    }
    let count = |state: ConsumerState| stats.consumers.iter().filter(|it| it.state == state).count();
    let (full, slow, paused) =
        (count(ConsumerState::AtPrefetch), count(ConsumerState::Slow), count(ConsumerState::Paused));
    let active = stats.consumers.len() - count(ConsumerState::Standby);
    let who = |some: usize, one: &str, many: &str| match some {
        1 if stats.consumers.len() == 1 => format!("the only consumer {one}"),
        1 if active == 1 => format!("the active consumer {one}"),
        1 => format!("one consumer {one}"),
        2 if active == 2 => format!("both consumers {many}"),
        _ if some == active => format!("all {some} consumers {many}"),
        _ => format!("{some} consumers {many}"),
    };
    let (reason, cause): (&str, String) = if stats.consumers.is_empty() {
        ("no_consumer", "the queue has no consumer".into())
    } else if stats.behind_key >= stats.ready.count {
        ("key", "an earlier message with the same key is still in flight".into())
    } else if let Some(rate) = rules.rate.filter(|_| full + slow + paused < active) {
        ("rate", format!("the queue delivers at most {} a second", rate.per_second))
    } else if full + slow + paused < active {
        return ("flowing", "Messages are on their way to a consumer that has room.".into());
    } else {
        let causes = [
            ("slow", slow, "is reading too slowly", "are reading too slowly"),
            ("paused", paused, "has paused its channel", "have paused their channels"),
            ("prefetch", full, "is at its prefetch limit", "are at their prefetch limit"),
        ];
        let present = || causes.iter().filter(|(_, some, ..)| *some > 0);
        let clauses: Vec<String> = present().map(|(_, some, one, many)| who(*some, one, many)).collect();
        (present().max_by_key(|(_, some, ..)| *some).map_or("prefetch", |it| it.0), clauses.join(" and "))
    };
    let waiting = are_waiting(stats.ready.count);
    match alarm {
        // A channel that publishes is held during an alarm, and so are its acks.
        Some(alarm) if reason == "prefetch" => (
            "alarm",
            format!(
                "{waiting} because {cause}; the broker is {alarm}, and takes no acks on channels that also publish."
            ),
        ),
        _ => (reason, format!("{waiting} because {cause}.")),
    }
}

fn are_waiting(count: u64) -> String {
    let mut digits = count.to_string();
    (1..digits.len()).rev().skip(2).step_by(3).for_each(|at| digits.insert(at, ','));
    if count == 1 { "1 message is waiting".into() } else { format!("{digits} messages are waiting") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_grouped_in_thousands() {
        let counts = [1, 999, 1000, 1_234_567].map(|count| are_waiting(count).replace(" are waiting", ""));
        assert_eq!(counts, ["1 message is waiting", "999 messages", "1,000 messages", "1,234,567 messages"]);
    }

    #[test]
    fn an_alarm_explains_an_empty_queue_but_not_one_without_a_consumer() {
        let mut stats = Stats::default();
        assert_eq!(explain(&stats, &Rules::default(), Some(Alarm::Disk)).0, "alarm");
        stats.ready.count = 2;
        assert_eq!(explain(&stats, &Rules::default(), Some(Alarm::Disk)).0, "no_consumer");
    }
}

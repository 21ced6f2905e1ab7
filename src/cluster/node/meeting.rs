//! What a node does while it knows no leader: it asks the others how they stand, and works out whether to form a
//! cluster, to wait, or to tell the operator of a mistake.

use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::consensus::SILENCE;
use super::state::Node;
use crate::cluster::member::Member;
use crate::cluster::raft::network::Caller;
use crate::cluster::raft::protocol::{Folder, Status};
use crate::cluster::raft::types::NodeId;
use crate::error::Error;

/// The time between two rounds of questions. The first few come sooner, so that nodes which start together meet at once.
const PAUSE: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_millis(8);

/// How a meeting ends.
#[derive(Debug)]
pub(super) enum Verdict {
    /// This node is to form a cluster with these.
    Form(Vec<(NodeId, Member)>),
    /// It has a copy of the cluster's store, but no id to take part under.
    Heal,
    Refuse(Error),
}

/// Why it goes on.
#[derive(Debug, PartialEq, Eq)]
enum Wait {
    /// It should pass by itself.
    For(String),
    /// Some setting is wrong, and no node can tell whose.
    Mistake(String),
}

type Answer = (Member, io::Result<Status>);

/// Asks whenever the node's door is shut, until there is a verdict.
pub(super) async fn hold(node: &Node) -> Verdict {
    let mut pause = FIRST_PAUSE;
    loop {
        if node.door.borrow().leader().is_none() {
            let answers = ask_all(node).await;
            match judge(&node.settings.own, &node.status(), &answers) {
                Ok(verdict) => return verdict,
                Err(_) if node.door.borrow().leader().is_some() => {}
                Err(Wait::For(reason)) => node.wait_because(reason, false),
                Err(Wait::Mistake(reason)) => node.wait_because(reason, true),
            }
        }
        sleep(pause).await;
        pause = PAUSE.min(2 * pause);
    }
}

/// Waits until a leader lists this node as a member, and has served for longer than it could without a majority. One
/// that has only been elected may yet meet the fault that this node has met.
pub(super) async fn find_leader(node: &Node) {
    let serving_vote = async || {
        let serves =
            |it: &Status| it.is_leading && it.fault.is_none() && it.members.contains(&node.settings.own);
        ask_all(node).await.into_iter().filter_map(|(_, answer)| answer.ok()).find(serves)?.vote
    };
    loop {
        let vote = serving_vote().await;
        sleep(if vote.is_some() { SILENCE } else { PAUSE }).await;
        if vote.is_some() && serving_vote().await == vote {
            return;
        }
    }
}

/// Asks the node's peers and members, and then the members that those name. The node's own address is among them.
async fn ask_all(node: &Node) -> Vec<Answer> {
    let mut answers: Vec<Answer> = Vec::new();
    let mut named: Vec<Member> = [node.settings.peers.clone(), node.status().members].concat();
    for _ in 0..2 {
        let mut new: Vec<Member> = Vec::new();
        for member in named {
            if !new
                .iter()
                .chain(answers.iter().map(|(asked, _)| asked))
                .any(|it| it.address == member.address)
            {
                new.push(member);
            }
        }
        let ask = async |member: Member| {
            let answer = Caller::new(&node.machine, &member.address).status(None).await;
            (member, answer)
        };
        answers.extend(join_all(new.into_iter().map(ask)).await);
        named =
            answers.iter().flat_map(|(_, answer)| answer).flat_map(|status| status.members.clone()).collect();
    }
    answers
}

fn judge(own: &Member, status: &Status, answers: &[Answer]) -> Result<Verdict, Wait> {
    let refuse = |text: String| Ok(Verdict::Refuse(Error::invalid(text)));
    let heard = || answers.iter().filter_map(|(member, answer)| Some((member, answer.as_ref().ok()?)));
    let others = || heard().filter(|(_, other)| other.run != status.run);
    if let Some((member, _)) = others().find(|(member, other)| *member == own && other.name == own.name) {
        return refuse(format!(
            "two nodes are called {}, and the other is at {}; check --node",
            own.name, member.address
        ));
    }
    let replicas = || others().filter_map(|(member, other)| Some((member, other, other.folder.cluster()?)));
    let leader = replicas().find(|(_, other, _)| other.is_leading);
    let listed =
        leader.and_then(|(_, leader, _)| leader.members.iter().find(|member| member.name == own.name));
    match (status.folder, leader) {
        (Folder::Replica(cluster), Some((member, _, other))) if other != cluster && listed.is_some() => {
            refuse(format!(
                "its folder belongs to another cluster than the one that {member} leads; check --data-dir"
            ))
        }
        (Folder::Brought(origin), _)
            if let Some((member, ..)) = replicas().find(|it| Some(it.2) != origin) =>
        {
            refuse(format!(
                "two folders have data: this node's, and that of {member}; start this node on an empty one"
            ))
        }
        (Folder::Brought(_), Some(_)) if listed == Some(own) => Ok(Verdict::Heal),
        (Folder::Empty, _) if let Some(listed) = listed.filter(|listed| *listed != own) => refuse(format!(
            "the cluster has {listed}, and this node's list says {own}; check --node and --peers"
        )),
        (Folder::Replica(cluster), _) if let Some((member, ..)) = replicas().find(|it| it.2 != cluster) => {
            Err(Wait::Mistake(format!("{member} is a node of another cluster")))
        }
        (_, Some(_)) if listed.is_none() => Err(Wait::Mistake(format!(
            "it is not a member of the cluster; to join, run `leveret cluster add {own}`"
        ))),
        (Folder::Empty, Some((member, ..))) => {
            Err(Wait::For(format!("it is to be sent the data of {member}")))
        }
        (_, Some((member, ..))) => Err(Wait::For(format!("it has not heard from the leader {member}"))),
        _ if status.folder.cluster().is_some() || replicas().next().is_some() => {
            check_answers(own, answers)?;
            Err(Wait::For("it knows no leader".into()))
        }
        _ => judge_forming(own, status, answers),
    }
}

/// For a node that has met no cluster.
fn judge_forming(own: &Member, status: &Status, answers: &[Answer]) -> Result<Verdict, Wait> {
    let is_first = status.peers.first() == Some(own);
    let only_first = "only the first node of --peers may bring data; start the others on empty folders";
    let misplaced =
        || Ok(Verdict::Refuse(Error::invalid(format!("this node's folder has data, but {only_first}"))));
    if status.folder == Folder::Brought(None) && !is_first {
        return misplaced();
    }
    check_answers(own, answers)?;
    let mut others: Vec<(NodeId, Member)> = Vec::new();
    for (member, other) in answers.iter().filter(|(member, _)| member != own) {
        let Ok(other) = other else { continue };
        if other.peers != status.peers {
            let list: Vec<String> = other.peers.iter().map(Member::to_string).collect();
            return Err(Wait::Mistake(format!(
                "the lists disagree: node {} has --peers {}",
                member.name,
                list.join(",")
            )));
        }
        match (other.folder, other.id) {
            (Folder::Brought(_), _) if status.peers.first() == Some(member) => {}
            (Folder::Brought(_), _) => {
                return Err(Wait::Mistake(format!("{member} has data, but {only_first}")));
            }
            (Folder::Empty, Some(id)) => others.push((id, member.clone())),
            _ => return Err(Wait::For(format!("{member} has not opened its folder"))),
        }
    }
    match status.folder {
        _ if is_first => Ok(Verdict::Form(others)),
        Folder::Brought(_) => misplaced(),
        _ => Err(Wait::For("the first node is to form the cluster".into())),
    }
}

/// Waits for any other node that has not answered under its name.
fn check_answers(own: &Member, answers: &[Answer]) -> Result<(), Wait> {
    let wait = |(member, answer): &Answer| match answer {
        Ok(other) if other.name == member.name => None,
        Ok(other) => Some(Wait::Mistake(format!(
            "the node at {} is called {}, not {}",
            member.address, other.name, member.name
        ))),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
            Some(Wait::Mistake(format!("cannot talk to {member}: {cause}")))
        }
        Err(_) if member == own => None,
        Err(cause) => Some(Wait::For(format!("cannot reach {member}: {cause}"))),
    };
    answers.iter().filter_map(wait).min_by_key(|wait| matches!(wait, Wait::For(_))).map_or(Ok(()), Err)
}

impl Folder {
    fn cluster(self) -> Option<u64> {
        if let Folder::Replica(cluster) = self { Some(cluster) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three nodes with empty folders, which all answer.
    fn statuses() -> Vec<Status> {
        let peers = Member::parse_list("a=a:1,b=b:1,c=c:1").unwrap();
        let status = |(run, member): (u64, &Member)| Status {
            name: member.name.clone(),
            run,
            peers: peers.clone(),
            folder: Folder::Empty,
            id: Some(run),
            ..Status::default()
        };
        (0..).zip(&peers).map(status).collect()
    }

    fn lead(status: &mut Status, cluster: u64) {
        (status.folder, status.is_leading, status.members) =
            (Folder::Replica(cluster), true, status.peers.clone());
    }

    /// What node `own` makes of the three, once `change` has been made to them.
    fn verdict(own: usize, change: impl FnOnce(&mut [Status])) -> String {
        let mut all = statuses();
        change(&mut all);
        let peers = all[own].peers.clone();
        let answer = |status: &Status| {
            if status.name.is_empty() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(status.clone()) }
        };
        let answers: Vec<Answer> = peers.iter().cloned().zip(all.iter().map(answer)).collect();
        format!("{:?}", judge(&peers[own], &all[own], &answers))
    }

    #[track_caller]
    fn check(verdict: &str, parts: [&str; 2]) {
        assert!(parts.iter().all(|part| verdict.contains(part)), "{verdict}");
    }

    #[test]
    fn only_the_first_forms_and_only_once_all_have_met() {
        check(&verdict(0, |_| ()), ["Form([(1,", "(2,"]);
        check(&verdict(0, |all| all[0].folder = Folder::Brought(None)), ["Form([(1,", "(2,"]);
        check(&verdict(1, |_| ()), ["For", "the first node"]);
        check(&verdict(0, |all| all[2].name.clear()), ["For", "cannot reach c"]);
        check(&verdict(0, |all| all[2].folder = Folder::Unknown), ["For", "has not opened"]);
    }

    #[test]
    fn a_first_node_that_has_lost_its_disk_forms_nothing() {
        check(&verdict(0, |all| all[2].folder = Folder::Replica(7)), ["For", "knows no leader"]);
        check(&verdict(0, |all| lead(&mut all[1], 7)), ["For", "is to be sent"]);
    }

    #[test]
    fn each_mistake_is_named() {
        check(&verdict(0, |all| all[1].peers.swap(1, 2)), ["Mistake", "lists disagree"]);
        check(&verdict(0, |all| all[1].name = "c".into()), ["Mistake", "is called c, not b"]);
        check(&verdict(0, |all| all[1].folder = Folder::Brought(None)), ["Mistake", "b=b:1 has data"]);
        check(&verdict(1, |all| all[1].folder = Folder::Brought(None)), ["Refuse", "only the first"]);
        let with_leader = |own: usize, folder: Folder| {
            verdict(own, |all| (lead(&mut all[1], 7), all[own].folder = folder).0)
        };
        check(&with_leader(0, Folder::Brought(None)), ["Refuse", "two folders have data"]);
        check(&with_leader(2, Folder::Replica(8)), ["Refuse", "another cluster"]);
        check(&with_leader(2, Folder::Brought(Some(7))), ["Ok", "Heal"]);
        check(
            &verdict(2, |all| (lead(&mut all[1], 7), all[1].members.pop()).0),
            ["Mistake", "cluster add c=c:1"],
        );
        let moved = |all: &mut [Status]| (lead(&mut all[1], 7), all[1].members[2].address = "d:1".into()).0;
        check(&verdict(2, moved), ["Refuse", "the cluster has c=d:1"]);
    }

    #[test]
    fn a_second_node_of_one_name_gives_way() {
        let all = statuses();
        let answers: Vec<Answer> = all[0].peers.iter().cloned().zip(all.iter().cloned().map(Ok)).collect();
        let verdict = judge(&all[0].peers[1], &Status { run: 9, ..all[1].clone() }, &answers);
        check(&format!("{verdict:?}"), ["Refuse", "two nodes are called b"]);
    }
}

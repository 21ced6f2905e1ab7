// What only a stream has: its offsets, and its groups with their lag.

import { call, path } from "./api.js";
import { confirm } from "./dialog.js";
import { card, h, meter, state } from "./dom.js";
import { UNKNOWN, bytes, count, figure, plural, titled, visible } from "./format.js";
import { STILL_S } from "./rates.js";
import { actions, table } from "./table.js";

/** The group that is furthest behind, if there is one. */
const slowest = ({ groups }) => groups.reduce((worst, group) => (group.lag > worst.lag ? group : worst), groups[0]);

const offsetName = (group) => `offset of ${group.name}`;

/** Each group's offset, as counts for `Rates`. */
export const groupOffsets = ({ groups }) => Object.fromEntries(groups.map((group) => [offsetName(group), group.offset]));

/** How a stream stands: a tone, a few words and a sentence. */
export function streamStanding({ stream, consumers, recent: { seconds, changes } }) {
  const slowestThat = (holds) => slowest({ groups: stream.groups.filter(holds) });
  const [group, unread] = [slowest(stream), slowestThat((it) => it.lag && !it.consumers)];
  const stuck = seconds >= STILL_S && slowestThat((it) => changes[offsetName(it)] === 0 && it.lag - changes.publish > it.consumers);
  const behind = ({ name, lag }) => `The group ${visible(name)} is ${plural(lag, "message")} behind`;
  if (unread) return ["warn", "Group unread", `${behind(unread)}, and has no consumer.`];
  if (stuck) return ["warn", "Group stuck", `${behind(stuck)}, and has not moved in the last few seconds.`];
  if (group?.lag) return ["calm", `Lag of ${count(group.lag)}`, `${behind(group)}.`];
  return group ? ["good", "Groups caught up", "Every group has acked all that the stream keeps."] : ["calm", consumers ? "Being read" : "No reader", "A stream keeps its messages for every reader."];
}

/** The tiles before and after those of the rates. */
export function streamTiles({ stream, messages, message_bytes_ready: size }) {
  const [{ first_offset: first, next_offset: next, messages_skipped: skipped }, group] = [stream, slowest(stream)];
  return [
    [["Kept", count(messages), bytes(size)], ["Next offset", count(next), first < next ? `the oldest is ${count(first)}` : "none is kept"]],
    [["Most lag", group ? count(group.lag) : UNKNOWN, plural(stream.groups.length, "group")], skipped > 0 && ["Missed", count(skipped), "taken by retention before a read"]],
  ];
}

/** A stream's groups. It is hidden for any other queue. */
export function groupCard(vhost, name) {
  const forget = ({ name: group, offset }) =>
    confirm(`Forget the group ${visible(group)} of ${titled(vhost, name)}?`,
      `Its place at offset ${count(offset)} is lost. A consumer that names it again starts where its own x-stream-offset says.`,
      "Forget", () => call("DELETE", path("queues", vhost, name, "groups", group)));
  const rows = table([
    { title: "Group", cell: (it) => h("span.name", visible(it.name)) },
    { title: "Consumers", cell: (it) => (it.consumers ? count(it.consumers) : state(it.lag ? "warn" : "calm", "None")) },
    { title: "Offset", number: true, cell: (it) => figure(it.offset) },
    { title: "Lag", long: true, cell: (it) => meter("ready", it.share, plural(it.lag, "message")) },
    actions(["Forget", forget, (it) => it.mayForget]),
  ], (it) => it.name, "No consumer has named a group with x-stream-group.");
  const node = card("Groups", null, rows.node);
  node.hidden = true;

  /** `may` is the user's rights to `queue`. */
  function show({ stream, messages }, may) {
    node.hidden = !stream;
    if (stream) rows.show(stream.groups.map((it) => ({ ...it, share: it.lag / (messages || 1), mayForget: may.read && !it.consumers })));
  }

  return { node, show };
}

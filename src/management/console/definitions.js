// Exporting definitions, and importing them after a dry run. Neither goes by the virtual host that the menu shows.

import { call, download, path } from "./api.js";
import { ask, choice, points, tell, text } from "./dialog.js";
import { h, notice } from "./dom.js";
import { count, plural, sentence, visible } from "./format.js";

const only = (page, words) => page.vhosts.map((vhost) => [vhost, `${words} ${visible(vhost)}`]);

export function exportDefinitions(page) {
  const hint = "One virtual host's export has no users or permissions. No export has messages, so it is not a backup of them.";
  const field = choice("vhost", "What to export", [["", "The whole broker, with its users"], ...only(page, "Only")], "", hint);
  ask("Export definitions", field, "Export", async ({ vhost }) => {
    const file = new Blob([await download(path("definitions", vhost || null))], { type: "application/json" });
    const link = h("a", { href: URL.createObjectURL(file), download: vhost ? `definitions-of-vhost-${encodeURIComponent(vhost)}.json` : "definitions.json" });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  });
}

export function importDefinitions(page) {
  const fields = [
    text("file", "File", { type: "file", required: true, hint: "An export of Leveret or RabbitMQ." }),
    choice("vhost", "Into", [["", "The virtual hosts that the file names"], ...only(page, "Put it into")], ""),
  ];
  // The import is of the very bytes that were tried, even if the file changes.
  let tried;
  // An import of which some values fail is answered with 400, and with its report.
  const send = (vhost, query) => call("POST", path("definitions", vhost || null) + query, tried)
    .catch((error) => (error.answer?.failed ? error.answer : Promise.reject(error)));

  async function review({ file, vhost }) {
    tried = new Blob([await file.arrayBuffer()]);
    const report = await send(vhost, "?dry_run=true");
    const { imported, unchanged, overwritten = [], widened, failed } = report;
    const summary = `This is a dry run. Of ${plural(imported, "definition")}, ${count(imported - unchanged)} would be added or changed.`;
    const body = [notice("calm", summary), points("It would overwrite or drop", overwritten.map(sentence)), listsOf(report)];
    return { body, verb: failed.length ? "Import the rest" : "Import", danger: overwritten.length + widened.length > 0 };
  }

  ask("Import definitions", fields, "Dry run", async ({ vhost }) => {
    const report = await send(vhost, "");
    const isWhole = !report?.failed.length && !report?.skipped.length;
    tell(isWhole ? "Imported" : "Imported, except for these", isWhole && h("p", "Everything was imported."), report && listsOf(report));
  }, { review });
}

const listsOf = ({ failed, widened, skipped }) =>
  [["Refused", failed], ["Users gain rights", widened], ["Not honoured", skipped]].map(([title, lines]) => points(title, lines.map(sentence)));

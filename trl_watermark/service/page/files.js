// Checking files: a row for each, and for each row of a table.

import { checkText, findOriginals, readFile } from "./client.js";
import { byId, make } from "./dom.js";
import { notice, record, save, scrollToPassage } from "./record.js";
import { counted, explain, number, oneIn } from "./wording.js";

const AT_ONCE = 3; // Few enough to leave the browser connections, and enough for short texts to pass a long one.

let rows = [];
const running = new Set();
const inState = (...states) => rows.filter((row) => states.includes(row.state));

/** Its content is a `file` to read, or a `text` to check. */
class Row {
  constructor(name, content) {
    Object.assign(this, { name, content, status: make("span", { className: "status" }) });
    const summary = make("summary", {}, make("bdi", { className: "name" }, name), this.status);
    this.element = make("details", { ontoggle: () => scrollToPassage(this.element) }, summary, make("div", {}));
    this.wait();
  }

  show(state, kind, status, body = notice(kind, status)) {
    this.state = state;
    this.element.className = `row ${kind}`;
    this.status.textContent = status;
    this.element.lastChild.replaceWith(body);
  }

  wait() {
    this.show("waiting", "pending", "Waiting");
  }

  fail(message) {
    const body = notice(
      "failed",
      "Not checked",
      make("p", { className: "print-only" }, this.name),
      make("p", {}, message),
    );
    this.show("failed", "failed", "Not checked", body);
    this.element.open = inState("failed").length <= 3; // More would bury the list.
  }

  showOriginal(original) {
    this.element.querySelectorAll(".copy").forEach((note) => note.remove());
    if (!original) return;
    this.status.append(make("span", { className: "copy note" }, " (near-copy)"));
    const words = [
      "This text is a near-copy of ",
      make("bdi", {}, original.name),
      ", so they are one piece of evidence.",
    ];
    this.element.querySelector(".actions").before(make("p", { className: "copy" }, ...words));
  }

  async run() {
    const { signal } = (this.controller = new AbortController());
    const options = { signal, onWait: () => this.show("running", "pending", "Waiting for the service") };
    try {
      if ("file" in this.content) return await this.read(options);
      this.show("running", "pending", "Checking…");
      this.check = await checkText(this.content.text, this.content.prompt, options);
      const { title, brief } = explain(this.check);
      const status = (brief ?? title) + (this.content.note ? " (partly read)" : "");
      this.show("done", this.check.answer.verdict, status, record(this.check, this.content));
    } catch (error) {
      this.fail(signal.aborted ? "You stopped the check." : error.message);
    }
  }

  /** Rows for the file's texts take this one's place. */
  async read(options) {
    this.show("running", "pending", "Reading…");
    const found = await readFile(this.content.file, this.name, byId("column").value.trim(), options);
    const parts = found.map((each) => new Row(each.name, { ...each, prompt: each.prompt ?? this.content.prompt }));
    rows = rows.flatMap((row) => (row === this ? parts : row));
    this.element.replaceWith(...parts.map((part) => part.element));
  }
}

function advance() {
  for (const row of inState("waiting").slice(0, AT_ONCE - running.size)) {
    running.add(row);
    row.run().then(() => {
      running.delete(row);
      advance();
    });
  }
  summarize();
  if (!running.size) groupCopies();
}

const flaggedRows = () => inState("done").filter((row) => row.check.answer.is_watermarked);

async function groupCopies() {
  const flagged = flaggedRows();
  if (flagged.length < 2) return;
  const texts = flagged.map((row) => row.check.text);
  const originals = await findOriginals(texts, flagged[0].check.about.max_body_bytes).catch(() => null);
  if (running.size || flaggedRows().length !== flagged.length) return; // The list has changed meanwhile.
  if (!originals)
    return (byId("copies").textContent = "Copies couldn't be looked for. Count any as one piece of evidence.");
  flagged.forEach((row, index) => row.showOriginal(flagged[originals[index]]));
  const distinct = originals.filter((original) => original === null).length;
  if (distinct === flagged.length) return;
  const pieces = counted(distinct, "piece");
  byId("copies").textContent =
    `Some flagged texts are near-copies, so the ${number(flagged.length)} are ${pieces} of evidence.`;
}

function summarize() {
  const [done, failed, left] = [inState("done"), inState("failed"), inState("waiting", "running")];
  const flagged = flaggedRows();
  const found = `Watermark found in ${number(flagged.length)} of ${counted(done.length, "text")}`;
  byId("batch").hidden = !rows.length;
  byId("tally").textContent = left.length
    ? `Checking… ${number(rows.length - left.length)} of ${number(rows.length)} done`
    : [done.length && found, failed.length && `${number(failed.length)} not checked`].filter(Boolean).join("; ");
  Object.assign(byId("progress"), { max: rows.length || 1, value: rows.length - left.length, hidden: !left.length });
  byId("many").textContent = flagged.length && done.length > 1 && !left.length ? manyTexts(done) : "";
  byId("copies").textContent = "";
  byId("stop").hidden = !left.length;
  byId("retry").hidden = left.length || !failed.length;
  byId("download-all").hidden = byId("print-all").hidden = left.length || !done.length;
  byId("clear").hidden = left.length;
}

function manyTexts(done) {
  const chance = done.reduce((sum, row) => sum + row.check.answer.fpr, 0);
  const odds =
    chance < 0.5 ? `the chance of one is at most about ${oneIn(chance)}` : `up to ${Math.ceil(chance)} can be expected`;
  return `The more texts you check, the likelier a false alarm: among ${number(done.length)}, ${odds}.`;
}

/** `named` holds pairs of a name and a File. */
export function addFiles(named) {
  const added = named.map(([name, file]) => new Row(name, { file, prompt: byId("files-prompt").value }));
  rows.push(...added);
  byId("rows").append(...added.map((row) => row.element));
  advance();
  byId("batch").scrollIntoView({ block: "nearest" });
}

/** The files that were dropped, with those in dropped folders but for hidden ones and Word's lock files. */
export async function droppedFiles(transfer) {
  async function walk(entry) {
    const settled = (start) => new Promise(start).catch(() => null); // A row without its file says that it can't be opened.
    if (entry.isFile) return [[entry.fullPath.slice(1), await settled(entry.file.bind(entry))]];
    const [reader, children] = [entry.createReader(), []];
    let page;
    while ((page = await settled(reader.readEntries.bind(reader)))?.length) children.push(...page);
    if (!page) return [[entry.fullPath.slice(1), null]];
    const visible = children.filter((child) => !/^(\.|~\$)/.test(child.name));
    visible.sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));
    return (await Promise.all(visible.map(walk))).flat();
  }
  const items = Array.from(transfer.items).filter((item) => item.kind === "file");
  const found = items.map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? walk(entry) : [[file.name, file]];
  });
  return (await Promise.all(found)).flat();
}

byId("choose").addEventListener("click", () => byId("file").click());
byId("stop").addEventListener("click", () => {
  inState("waiting").forEach((row) => row.fail("You stopped the check."));
  running.forEach((row) => row.controller.abort());
});
byId("retry").addEventListener("click", () => {
  for (const row of inState("failed")) {
    row.element.open = false;
    row.wait();
  }
  advance();
});
byId("clear").addEventListener("click", () => {
  rows = [];
  byId("rows").replaceChildren();
  summarize();
});
byId("download-all").addEventListener("click", () => save("watermark-records.html", [byId("batch")]));
byId("print-all").addEventListener("click", () => print());

// A check as it is shown, printed and saved.

import { button, download, make } from "./dom.js";
import { counted, explain, modelOf, oneIn } from "./wording.js";

export function notice(kind, title, ...children) {
  return make("article", { className: `record ${kind}` }, make("h2", {}, title), ...children);
}

/** `source` is absent for a pasted text, and otherwise holds a `name`, a `note` and the file's `sha256`. */
export function record(check, source) {
  const { text, prompt, answer } = check;
  const { title, paragraphs } = explain(check);
  const stem = (source?.name ?? "text").replace(/[^\p{L}\p{N}]+/gu, "-");
  const article = notice(
    answer.verdict,
    title,
    source?.note && make("p", {}, make("strong", {}, "Partly read: "), source.note),
    ...paragraphs.map((paragraph) => make("p", {}, paragraph)),
    make(
      "div",
      { className: "actions screen-only" },
      button("Download the record", () => save(`${stem}-record.html`, [article])),
      button("Print", () => printOnly(article)),
      button("Download the text", () => download(`${stem}.txt`, "text/plain;charset=utf-8", text)),
    ),
    make("h3", {}, "The text that was checked"),
    highlighted(text, answer.passages ?? []),
    ...(prompt ? promptGiven(check) : []),
    make("h3", {}, "Record"),
    facts(check, source),
    make("p", { className: "note" }, "This record isn't signed. To confirm it, check the same text again."),
  );
  const caption = `Record of a watermark check${source ? `: ${source.name}` : ""}`;
  article.prepend(make("p", { className: "print-only note" }, caption));
  return article;
}

function highlighted(text, passages) {
  const box = make("div", { className: "words checked-text", dir: "auto", tabIndex: 0 });
  const characters = Array.from(text); // The offsets count code points, and JavaScript's don't.
  let done = 0;
  for (const { start, end } of passages) {
    const from = Math.max(start, done);
    if (end <= from) continue;
    box.append(characters.slice(done, from).join(""), make("mark", {}, characters.slice(from, end).join("")));
    done = end;
  }
  box.append(characters.slice(done).join(""));
  return box;
}

export function scrollToPassage(container) {
  const mark = container.querySelector("mark");
  if (mark) mark.parentElement.scrollTop = mark.offsetTop - 60;
}

const plain = (content) => (typeof content === "string" ? content : JSON.stringify(content));

function promptGiven({ prompt, about }) {
  const words =
    typeof prompt === "string" ? prompt : prompt.map((turn) => `${turn.role}: ${plain(turn.content)}`).join("\n");
  const title = `The prompt that was given${about.reads_prompts ? "" : " (this detector doesn't use it)"}`;
  return [make("h3", {}, title), make("div", { className: "words", dir: "auto" }, words)];
}

function facts(check, source) {
  const { text, answer, about } = check;
  const detectors = answer.is_watermarked || about.models.length === 1 ? [answer] : about.models;
  const hasScore = answer.p_value !== null && answer.verdict !== "too_short";
  const rows = {
    File: source?.name,
    "Checked for": modelOf(check),
    "Checked at": `${new Date(answer.checked_at).toISOString().slice(0, 19).replace("T", " ")} UTC`,
    "Checked by": location.origin + location.pathname,
    Length: `${counted(text.match(/\S+/g)?.length ?? 0, "word")}; ${counted(answer.num_scored_tokens, "token")} scored`,
    "Allowed false alarms": oneIn(answer.fpr),
    "p-value": hasScore && (answer.p_value < 1e-300 ? "below 1e-300" : answer.p_value.toPrecision(2)),
    Detector: detectors.map((each) => each.detector_id).join(", "),
    "SHA-256 of the text": answer.text_sha256,
    "SHA-256 of the file": source?.sha256,
  };
  const cells = Object.entries(rows).flatMap(([name, value]) =>
    value ? [make("dt", {}, name), make("dd", {}, make("bdi", {}, value))] : [],
  );
  return make("dl", { className: "facts" }, ...cells);
}

function printOnly(article) {
  const row = article.closest(".row");
  row?.classList.add("chosen");
  addEventListener("afterprint", () => row?.classList.remove("chosen"), { once: true });
  print();
}

/** One HTML file, which runs no script and loads nothing. It is made here, so it works when the service is gone. */
export function save(name, parts) {
  const main = make("main", { className: "saved" }, make("h1", {}, "Record of a watermark check"), make("br", {}));
  main.append(...parts.map((part) => part.cloneNode(true)));
  main.querySelectorAll(".screen-only").forEach((control) => control.remove());
  const rules = Array.from(document.styleSheets[0].cssRules, (rule) => rule.cssText).join("\n");
  const head = `<!doctype html><html lang="en"><meta charset="utf-8"><title>Record of a watermark check</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">`;
  download(name, "text/html;charset=utf-8", `${head}<style>${rules}</style>${main.outerHTML}</html>`);
}

// The page's frame: what it says about the model, its two tabs, and dropped files.

import { fetchAbout } from "./client.js";
import { byId, make } from "./dom.js";
import { addFiles, droppedFiles } from "./files.js";
import "./paste.js";
import { caught, falseAlarms, lengthOf, modelNames, number, strength } from "./wording.js";

function describe(about) {
  byId("unreachable").hidden = true;
  byId("model").textContent = modelNames(about.models);
  byId("strength").textContent = strength(about.fpr);
  byId("odds").textContent = falseAlarms(about.fpr);
  byId("token-field").hidden = !about.needs_token;
  byId("size").textContent = `, up to ${about.max_file_bytes / 2 ** 20} MB each`;
  byId("rates").replaceChildren(...about.models.flatMap((model) => ratesTable(model, about)));
  const contacts = new Set(about.models.map((model) => model.contact).filter(Boolean));
  byId("contact").textContent = contacts.size ? `Questions: ${[...contacts].join("; ")}` : "";
  for (const note of document.querySelectorAll(".prompt-note")) {
    note.textContent = about.reads_prompts
      ? "It helps with short texts. Give only the real prompt: trying several makes a false alarm likelier."
      : "This model's detector doesn't use it, but the record keeps it.";
  }
}

function ratesTable(model, about) {
  if (!model.detection_by_length.length) return [];
  const line = (tag, ...cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const lines = model.detection_by_length.map((f) => line("td", lengthOf(f), caught(f, about), number(f.n)));
  return [
    make("h3", {}, "Longer texts give surer results"),
    make("p", { className: "note" }, `Measured on unedited texts by ${model.name}, without their prompts.`),
    make("table", {}, line("th", "Length", "Caught", "Texts tested"), ...lines),
  ];
}

function showTab(wanted) {
  for (const name of ["paste", "files"]) {
    byId(name).hidden = name !== wanted;
    byId(`${name}-tab`).ariaSelected = name === wanted;
  }
}

addEventListener("about", (event) => describe(event.detail));
byId("paste-tab").addEventListener("click", () => showTab("paste"));
byId("files-tab").addEventListener("click", () => showTab("files"));
byId("file").addEventListener("change", ({ target }) => {
  showTab("files");
  addFiles(Array.from(target.files, (file) => [file.name, file]));
  target.value = ""; // So that the same file can be chosen again.
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", async (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  showTab("files");
  addFiles(await droppedFiles(event.dataTransfer));
});

fetchAbout().catch((error) => Object.assign(byId("unreachable"), { hidden: false, textContent: error.message }));

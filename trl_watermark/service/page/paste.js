// Checking a pasted text.

import { checkText } from "./client.js";
import { byId, make } from "./dom.js";
import { notice, record, scrollToPassage } from "./record.js";

let running = null;

function show(content, isBusy = false) {
  byId("result").replaceChildren(content ?? "");
  byId("result").hidden = !content;
  byId("check").disabled = isBusy;
  byId("cancel").hidden = !isBusy;
}

/** Hanging up also tells the service to drop the work. */
function forget() {
  running?.abort();
  show(null);
}

async function check() {
  forget();
  const { signal } = (running = new AbortController());
  const pending = (title, words) => show(notice("pending", title, make("p", {}, words)), true);
  const onWait = () => pending("Waiting…", "The service is busy. Your text will be checked as soon as it can be.");
  pending("Checking…", "A long text can take minutes.");
  byId("result").scrollIntoView({ block: "nearest" });
  let outcome;
  try {
    outcome = record(await checkText(byId("text").value, byId("prompt").value, { signal, onWait }));
  } catch (error) {
    outcome = notice("failed", "The text was not checked", make("p", {}, `${error.message} Your text is still above.`));
  }
  if (signal.aborted) return;
  show(outcome);
  scrollToPassage(outcome);
  byId("result").focus({ preventScroll: true }); // It closes a phone's keyboard, and a screen reader reads it out.
  byId("result").scrollIntoView({ block: "nearest" });
}

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  check();
});
byId("form").addEventListener("input", forget);
byId("cancel").addEventListener("click", forget);

// What a result means, in plain words. Beyond the verdict it goes by a text's length alone, never by its score.

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const modelNames = (models) =>
  new Intl.ListFormat("en", { type: "disjunction" }).format(models.map((m) => m.name));
export const oneIn = (share) => `1 in ${share > 0.1 ? +(1 / share).toFixed(1) : number(Math.floor(1 / share + 1e-6))}`;
export const falseAlarms = (fpr) => `Of texts from elsewhere, at most about ${oneIn(fpr)} is flagged by mistake.`;
export const strength = (fpr) => (fpr <= 0.01 ? "strong evidence" : "some evidence");

const WORDS_A_TOKEN = 0.75; // In English, for figures that give no count of words.
export const lengthOf = (figure) => `about ${figure.num_words ?? Math.round(WORDS_A_TOKEN * figure.num_tokens)} words`;

/** The figure is an upper bound if it was measured at a looser threshold than the service's. */
export const caught = (figure, about) =>
  (figure.fpr > about.fpr / about.models.length ? "at most " : "") + percent(figure.value);

const SHORT_TOKENS = 100; // Where a model has no figures, a text with fewer is called short.

/** The measured lengths on either side of `tokens`, and the detection rate between them. */
function around(figures, tokens) {
  const below = figures.findLast((figure) => figure.num_tokens <= tokens);
  const above = figures.find((figure) => figure.num_tokens > tokens);
  if (!below || !above) return { nearest: [below ?? above], rate: (below ?? above).value, isBeyond: !above };
  const share = (tokens - below.num_tokens) / (above.num_tokens - below.num_tokens);
  return { nearest: [below, above], rate: below.value + share * (above.value - below.value) };
}

function missedForLength({ answer, about }) {
  const tokens = answer.num_scored_tokens;
  const notes = about.models.map((model) => {
    if (!model.detection_by_length.length) {
      const unmeasured = "This text is short, and short texts are often missed. How often wasn't measured for";
      return { sentence: tokens < SHORT_TOKENS && `${unmeasured} ${model.name}.` };
    }
    const { nearest, rate, isBeyond } = around(model.detection_by_length, tokens);
    if (isBeyond && tokens > 1.25 * nearest[0].num_tokens) return {};
    const parts = nearest.map((figure) => `${caught(figure, about)} of those of ${lengthOf(figure)}`);
    const whose = about.models.length > 1 ? model.name : "this model";
    return {
      isUsual: rate < 0.5,
      sentence: `In tests on texts by ${whose}, the check caught ${parts.join(", and ")}.`,
    };
  });
  return {
    isUsual: notes.every((note) => note.isUsual),
    sentences: notes.map((note) => note.sentence).filter(Boolean),
  };
}

export function modelOf({ answer, about }) {
  const matched = about.models.filter((model) => model.detector_id === answer.detector_id);
  if (!matched.length) return `the model of detector ${answer.detector_id}`;
  return modelNames(answer.is_watermarked ? matched : about.models);
}

function placing({ passages }) {
  const some = "Don't assume that all of it came from the model.";
  if (passages === null) return `This service doesn't show which parts of a text carry the watermark. ${some}`;
  if (!passages.length)
    return `The evidence can't place the watermark in any one passage, so nothing is highlighted. ${some}`;
  return "The evidence points to the highlighted text. Where it starts and ends is an estimate.";
}

/** A title, a shorter one for a list, and paragraphs. */
export function explain(check) {
  const { answer } = check;
  if (answer.verdict === "watermarked") {
    const paragraphs = [
      `This is ${strength(answer.fpr)} that ${modelOf(check)} wrote some or all of this text. ${falseAlarms(answer.fpr)}`,
      placing(answer),
      "A watermark points to a model, never to who used it. Weigh it with other evidence, and hear the author first.",
    ];
    return { title: "Watermark found", paragraphs };
  }
  if (answer.verdict === "too_short") {
    const paragraphs = [
      "Nothing can be said about this text. It needs a few sentences at least, not counting repeats.",
    ];
    return { title: "Too short to judge", paragraphs };
  }
  const { isUsual, sentences } = missedForLength(check);
  const limits =
    "This doesn't mean that a person wrote the text. It may come from another model, or from this one after rewriting.";
  if (!isUsual) return { title: "No watermark found", paragraphs: [limits, sentences.join(" ")] };
  return {
    title: "No watermark found, but so short a text is usually missed",
    brief: "Not found, but short texts are usually missed",
    paragraphs: [`${sentences.join(" ")} Check a longer text if you have one.`, limits],
  };
}

// Draw a clip, as a row of the list and in full.

import { byId, element, formatDuration, formatScore } from "./elements.js";

function badge(text, tone = "") {
  return element("span", { className: `badge ${tone}` }, text);
}

// Return the badges that say what has happened to a clip. An accepted clip with no edit has none.
function badges(clip) {
  const isDropped = clip.action === "drop";
  const showsReason = clip.reason && !(isDropped && clip.reason === "dropped_by_edit");
  const reason = clip.reason === "where" ? `fails ${clip.detail.split(" is ")[0]}` : clip.reason;
  return [
    isDropped && badge("dropped", "bad"),
    clip.action === "keep" && badge("kept", "good"),
    showsReason && badge(reason, "bad"),
    (clip.edit.text || clip.edit.speaker) && badge("corrected", "good"),
    clip.is_pending && badge("not yet published", "pending"),
  ].filter(Boolean);
}

// Return a row of the list. `score` is the index of the score to show on it, or -1.
export function clipRow(clip, score) {
  const isLeftOut = clip.action === "drop" || (clip.reason && clip.action !== "keep");
  const className = `${isLeftOut ? "left-out" : ""} ${clip.action === "drop" ? "dropped" : ""}`;
  const about = [clip.speaker, clip.id].filter(Boolean).join(" · ");
  return element(
    "li",
    { className, id: `clip-${clip.position}`, role: "option" },
    element("p", { className: "text", dir: "auto" }, clip.captions[0] || clip.transcript || "No caption"),
    element("p", { className: "number" }, score >= 0 && element("b", {}, formatScore(clip.scores[score]))),
    element("p", { className: "about dim" }, ...badges(clip), element("bdi", {}, about)),
    element("p", { className: "number dim" }, clip.seconds !== null && formatDuration(clip.seconds)),
  );
}

function markedText(pieces) {
  return pieces.map(([text, differs]) => (differs ? element("mark", {}, text) : text));
}

function scoreItem(score, value) {
  const fails = value < (score.min ?? -Infinity) || value > (score.max ?? Infinity);
  const limits = ["min", "max"].filter((bound) => score[bound] !== null).map((bound) => `${bound} ${score[bound]}`);
  return element(
    "div",
    { className: fails ? "fails" : "" },
    element("dt", {}, score.title),
    element("dd", {}, formatScore(value), element("span", { className: "dim" }, fails && ` ${limits.join(", ")}`)),
  );
}

export function showClip(clip, overview) {
  byId("clip").hidden = !clip;
  if (!clip) return;
  const status = badges(clip);
  if (!clip.reason && !clip.action) status.unshift(badge("accepted", "good"));
  byId("badges").replaceChildren(...status, ...(clip.split ? [badge(clip.split)] : []));
  byId("clip-id").textContent = clip.id;
  byId("detail").textContent = clip.reason ? `Rejected in this version: ${clip.detail}` : "";

  const captions = clip.captions.map((text) => element("p", { dir: "auto" }, text));
  if (clip.differences) captions[0].replaceChildren(...markedText(clip.differences[0]));
  if (!captions.length) captions.push(element("p", { className: "dim" }, "No caption"));
  byId("caption").replaceChildren(...captions);
  byId("caption-title").textContent = clip.is_model_labelled ? "Caption, from the transcript" : "Caption";
  byId("transcript-column").hidden = clip.transcript === null || clip.is_model_labelled;
  byId("transcript").replaceChildren(...(clip.differences ? markedText(clip.differences[1]) : [clip.transcript ?? ""]));

  byId("play").disabled = !clip.has_audio;
  byId("context").disabled = !clip.has_audio || clip.start_s === null;
  byId("tokens").disabled = !clip.has_tokens;
  for (const action of ["drop", "keep"]) byId(action).setAttribute("aria-pressed", clip.action === action);
  for (const id of ["drop", "keep", "edit-text", "edit-speaker"]) byId(id).disabled = !overview.is_editable;
  byId("speaker-name").textContent = clip.speaker ? `Speaker: ${clip.speaker}` : "Set speaker";
  byId("rename").hidden = !clip.speaker;
  const scores = overview.scores.map((score, index) => clip.scores[index] !== null && scoreItem(score, clip.scores[index]));
  byId("scores").replaceChildren(...scores.filter(Boolean));
}

// Keep the list of clips, the selected clip and the page's address in step with the view.
// The view is what the user has asked to see: the search, the filters, the order and the page.

import { clipRow, showClip } from "./clip_views.js";
import { byId, counted, element, formatDuration } from "./elements.js";
import { showHistogram } from "./histogram.js";
import * as player from "./player.js";
import { getJson } from "./requests.js";

export const VIEW_CONTROLS = ["search", "status", "reason", "speaker", "source", "split", "sort"];
const QUERY_KEYS = [...VIEW_CONTROLS, "descending", "page"];

export const state = { overview: null, view: {}, clips: [], count: 0, index: 0 };
let searchCount = 0; // An answer to any search but the latest is ignored.

export function selectedClip() {
  return state.clips[state.index];
}

function fillMenu(id, firstLabel, options) {
  const chosen = state.view[id] ?? "";
  if (chosen && !options.some(([value]) => value === chosen)) options = [...options, [chosen, chosen]];
  const first = firstLabel ? [new Option(firstLabel, "")] : [];
  byId(id).replaceChildren(...first, ...options.map(([value, label]) => new Option(label, value)));
  byId(id).value = chosen;
}

// Fetch what describes the whole version, and show it. Return true if it is another version than before.
export async function loadOverview() {
  const previousVersion = state.overview?.version;
  const overview = (state.overview = await getJson("overview"));
  document.title = `${overview.dataset}: review`;
  byId("dataset").textContent = overview.dataset;
  byId("version").textContent = `version ${overview.version}`;
  byId("notices").replaceChildren(...overview.notices.map((notice) => element("p", {}, notice)));
  byId("edits-file").textContent = overview.edits_file;
  byId("commands").replaceChildren(...overview.publish_commands.map((command) => element("code", {}, command)));
  byId("speakers").replaceChildren(...overview.values.speaker.map(([name]) => new Option("", name)));
  showPending(overview.pending);
  return overview.version !== previousVersion;
}

// Set the controls to the view, and show its histogram and its clips.
export async function showView() {
  const { overview, view } = state;
  for (const name of ["reason", "source", "split"]) {
    const values = overview.values[name];
    fillMenu(name, `Any ${name}`, values.map(([value, count]) => [value, `${value} (${count.toLocaleString("en")})`]));
    byId(name).hidden = values.length < (name === "reason" ? 1 : 2) && !view[name];
  }
  const scores = overview.scores;
  for (const key of ["sort", "score"]) {
    if (!scores.some((score) => score.name === view[key])) delete view[key];
  }
  fillMenu("sort", "In order", scores.map((score) => [score.name, `By ${score.title}`]));
  fillMenu("score", null, scores.map((score) => [score.name, score.title]));
  const limited = scores.find((score) => score.min !== null || score.max !== null);
  byId("score").value = view.score ?? view.sort ?? (limited ?? scores[0]).name;
  for (const id of ["search", "status", "speaker"]) byId(id).value = view[id] ?? "";
  await loadClips();
  await showHistogram(byId("score").value);
}

// Fetch the view's page of clips. Select the clip that the view names, or else the one at `index` (-1 is the last).
export async function loadClips(index = 0, play = false) {
  const { view } = state;
  const ownCount = ++searchCount;
  const found = await getJson("search", QUERY_KEYS.filter((key) => view[key]).map((key) => [key, view[key]]));
  if (ownCount !== searchCount) return;
  if (!found.clips.length && view.page) {
    delete view.page;
    return loadClips();
  }
  state.clips = found.clips.map((clip) => ({ ...clip, version: found.version }));
  state.count = found.count;
  const page = Number(view.page ?? 0);
  byId("count").textContent = found.count ? `${counted(found.count, "clip")}, ${formatDuration(found.seconds)}` : "No clip matches.";
  byId("page").textContent = `${(page + 1).toLocaleString("en")} of ${pageCount().toLocaleString("en")}`;
  byId("previous-page").disabled = page === 0;
  byId("next-page").disabled = page + 1 >= pageCount();
  byId("descending").textContent = view.descending ? "↓ Descending" : "↑ Ascending";
  showPending(found.pending);
  showRows();
  const named = state.clips.findIndex((clip) => clip.id === view.clip);
  select(named >= 0 ? named : index < 0 ? state.clips.length - 1 : index, play);
}

// Fetch the listed clips again after an edit. None leaves the list, so the user does not lose their place.
export async function refreshClips() {
  const listed = state.clips;
  const parameters = [["version", state.overview.version], ...listed.map((clip) => ["position", clip.position])];
  const answer = await getJson("clips", parameters);
  answer.clips.forEach((clip, index) => Object.assign(listed[index], clip));
  showPending(answer.pending);
  showRows();
  showClip(selectedClip(), state.overview);
}

function pageCount() {
  return Math.max(Math.ceil(state.count / state.overview.page_clips), 1);
}

function showPending(count) {
  byId("pending").hidden = !state.overview.edits_file;
  byId("pending").textContent = count ? `${counted(count, "edit")} to publish` : "No edit to publish";
  byId("pending").className = count ? "some" : "";
}

function showRows() {
  const score = state.overview.scores.findIndex(({ name }) => name === state.view.sort && name !== "seconds");
  byId("clips").replaceChildren(...state.clips.map((clip) => clipRow(clip, score)));
  markSelectedRow();
}

function markSelectedRow() {
  [...byId("clips").children].forEach((row, index) => row.setAttribute("aria-selected", index === state.index));
}

export function select(index, play = false) {
  state.index = index;
  const clip = selectedClip();
  state.view.clip = clip?.id;
  saveViewInAddress();
  markSelectedRow();
  closeForms();
  showClip(clip, state.overview);
  player.load(clip, { play });
  player.prefetch(state.clips[index + 1]);

  const list = byId("clips");
  const row = list.children[index];
  if (!row) return;
  list.setAttribute("aria-activedescendant", row.id);
  // Only the list scrolls. `scrollIntoView` would also move a phone's page away from the clip.
  const top = row.getBoundingClientRect().top - list.getBoundingClientRect().top;
  const margin = row.offsetHeight;
  list.scrollTop += Math.min(top - margin, 0) || Math.max(top + 2 * margin - list.clientHeight, 0);
}

// Go to the next clip (1) or the previous one (-1), and to another page if this one ends.
export async function move(step) {
  const play = byId("autoplay").checked;
  if (state.clips[state.index + step]) select(state.index + step, play);
  else await turnPage(step, step > 0 ? 0 : -1, play);
}

export async function turnPage(step, index = 0, play = false) {
  const page = Number(state.view.page ?? 0) + step;
  if (page < 0 || page >= pageCount()) return;
  Object.assign(state.view, { page, clip: null });
  await loadClips(index, play);
}

export function closeForms() {
  if (document.activeElement.closest("form")) byId("clips").focus({ preventScroll: true });
  byId("text-form").hidden = byId("speaker-form").hidden = true;
  byId("caption").hidden = false;
}

export function readViewFromAddress() {
  state.view = Object.fromEntries(new URLSearchParams(location.search));
}

export function saveViewInAddress() {
  const query = new URLSearchParams(Object.entries(state.view).filter(([, value]) => value));
  history.replaceState(null, "", `?${query}`);
}

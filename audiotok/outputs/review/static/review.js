// Start the page, and connect its controls and keys to what they do.

import * as list from "./clip_list.js";
import * as editing from "./editing.js";
import { byId, toast } from "./elements.js";
import { showHistogram } from "./histogram.js";
import * as player from "./player.js";

const SEARCH_DELAY_MS = 200;
const { state } = list;
let queue = Promise.resolve();

// Run an action after all earlier ones, so that quick key presses each act on the clip that the user expects.
function inTurn(action) {
  queue = queue.then(action).catch((error) => toast(error.message, true));
}

function changeView(changes) {
  Object.assign(state.view, { page: 0, clip: null }, changes);
  return list.loadClips();
}

function play(kind) {
  if (!byId(kind).disabled) player.toggle(kind, state.overview.context_seconds);
}

// Follow a new version, and edits that were made elsewhere. An open form is left alone.
async function catchUp() {
  if (!state.overview || document.querySelector("form:not([hidden])")) return;
  if (await list.loadOverview()) {
    toast(`Version ${state.overview.version} has been published.`);
    await list.showView();
  } else {
    await list.refreshClips();
  }
}

async function saveSpeaker(onAllClips) {
  await editing.saveSpeaker(onAllClips);
  await catchUp(); // The list of speakers has changed.
}

const ACTION_BY_BUTTON = {
  "next": () => list.move(1),
  "play": player.playOrPause,
  "context": () => play("context"),
  "tokens": () => play("tokens"),
  "drop": () => editing.toggleAction("drop"),
  "keep": () => editing.toggleAction("keep"),
  "edit-text": editing.openTextForm,
  "cancel-text": list.closeForms,
  "edit-speaker": editing.openSpeakerForm,
  "undo": editing.undo,
  "previous-page": () => list.turnPage(-1),
  "next-page": () => list.turnPage(1),
  "descending": () => changeView({ descending: !state.view.descending }),
  "show-pending": () => {
    state.view = { status: "pending" };
    return list.showView();
  },
};
const ACTION_BY_KEY = {
  "arrowdown": ACTION_BY_BUTTON.next,
  "n": ACTION_BY_BUTTON.next,
  "arrowup": () => list.move(-1),
  "p": () => list.move(-1),
  " ": ACTION_BY_BUTTON.play,
  "c": ACTION_BY_BUTTON.context,
  "t": ACTION_BY_BUTTON.tokens,
  "d": ACTION_BY_BUTTON.drop,
  "k": ACTION_BY_BUTTON.keep,
  "e": editing.openTextForm,
  "s": editing.openSpeakerForm,
  "u": editing.undo,
  "/": () => byId("search").focus(),
  "?": () => byId("keys").togglePopover(),
};
const REPEATING_KEYS = ["arrowdown", "arrowup", "n", "p"]; // Holding any other key down acts only once.

// Give the keys back to the list, so that Space plays and does not press the control that was last used.
function focusList() {
  byId("clips").focus({ preventScroll: true });
}

for (const [id, action] of Object.entries(ACTION_BY_BUTTON)) {
  byId(id).addEventListener("click", (event) => {
    const isFromPointer = event.detail > 0;
    if (isFromPointer) focusList();
    inTurn(action);
  });
}

let searchTimer;

function applyControl(id) {
  clearTimeout(searchTimer);
  const value = byId(id).value.trim();
  if (value === (state.view[id] ?? "")) return;
  inTurn(async () => {
    await changeView({ [id]: value });
    if (id === "sort" && value) await chooseScore(value);
  });
}

function chooseScore(name) {
  byId("score").value = state.view.score = name;
  list.saveViewInAddress();
  return showHistogram(name);
}

for (const id of list.VIEW_CONTROLS) byId(id).addEventListener("change", () => applyControl(id));
byId("search").addEventListener("input", () => {
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => applyControl("search"), SEARCH_DELAY_MS);
});
byId("score").addEventListener("change", () => inTurn(() => chooseScore(byId("score").value)));
for (const menu of document.querySelectorAll("select")) {
  // A menu that was opened with the pointer gives the keys back. With the keyboard, the arrows go on choosing.
  menu.addEventListener("pointerdown", () => menu.addEventListener("change", focusList, { once: true }));
}

byId("clips").addEventListener("click", (event) => {
  const index = [...byId("clips").children].indexOf(event.target.closest("li"));
  if (index < 0) return;
  inTurn(() => {
    list.select(index, byId("autoplay").checked);
    byId("clip").scrollIntoView({ block: "nearest" });
  });
});
byId("autoplay").addEventListener("click", (event) => event.detail > 0 && focusList());
byId("text-form").addEventListener("submit", (event) => {
  event.preventDefault();
  inTurn(editing.saveText);
});
byId("speaker-form").addEventListener("submit", (event) => {
  event.preventDefault();
  inTurn(() => saveSpeaker(event.submitter?.value === "all"));
});

// Return true if the key did something in a text field.
function handleKeyInField(event) {
  const { id } = event.target;
  if (event.key === "Escape") {
    list.closeForms();
    focusList();
  } else if (event.key === "Enter" && id === "text" && !event.shiftKey) {
    inTurn(editing.saveText);
  } else if (event.key === "Enter" && id === "new-speaker") {
    inTurn(() => saveSpeaker(event.shiftKey));
  } else if (event.key === "Enter" && list.VIEW_CONTROLS.includes(id)) {
    applyControl(id);
    focusList();
  } else if (event.key === " " && event.ctrlKey) {
    player.playOrPause();
  } else {
    return false;
  }
  return true;
}

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // Enter then confirms a word of Chinese, Japanese or Korean.
  const key = event.key.toLowerCase();
  if (event.target.matches("textarea, input:not([type=checkbox], [type=range])")) {
    if (handleKeyInField(event)) event.preventDefault();
    return;
  }
  if (key === "escape") list.closeForms();
  const isForControl = event.target.matches("select") || (key === " " && event.target.matches("button, [type=checkbox]"));
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const action = hasModifier ? key === "z" && !event.shiftKey && editing.undo : ACTION_BY_KEY[key];
  if (!action || isForControl) return;
  event.preventDefault();
  if (!event.repeat || REPEATING_KEYS.includes(key)) inTurn(action);
});

window.addEventListener("focus", () => inTurn(catchUp));
byId("pending").addEventListener("click", () => inTurn(catchUp));

inTurn(async () => {
  list.readViewFromAddress();
  await list.loadOverview();
  await list.showView();
  if (document.activeElement === document.body) focusList();
});

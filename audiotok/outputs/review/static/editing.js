// Save the user's edits, and undo them. A change is {id, field, old, new}, for one cell of the edits file.

import { closeForms, move, refreshClips, select, selectedClip, state } from "./clip_list.js";
import { byId, counted, toast } from "./elements.js";
import { postJson } from "./requests.js";

const undoStack = []; // Each item is the changes of one step.

// Send a request that saves changes, and show the clips as they then are, even if it fails.
async function save(path, body) {
  try {
    return await postJson(path, body);
  } finally {
    await refreshClips();
  }
}

// Put saved changes on the undo stack, and tell the user.
function remember(changes, message) {
  undoStack.push(changes);
  byId("undo").disabled = false;
  toast(message);
}

async function changeClip(field, value, message) {
  const clip = selectedClip();
  const change = { id: clip.id, field, old: clip.edit[field], new: value || null };
  if (change.old !== change.new) remember(await save("edits", [change]), message);
}

// Drop or keep the selected clip and go on, or take that action back.
export async function toggleAction(action) {
  const clip = selectedClip();
  if (!clip || !state.overview.is_editable) return;
  const done = action === "drop" ? "dropped" : "kept";
  if (clip.edit.action === action) return changeClip("action", null, `No longer ${done}.`);
  await changeClip("action", action, `Clip ${done}.`);
  if (clip === selectedClip()) await move(1);
}

function shownText(clip) {
  return clip.captions[0] ?? clip.transcript ?? "";
}

export function openTextForm() {
  const clip = selectedClip();
  if (!clip || !state.overview.is_editable) return;
  closeForms();
  byId("caption").hidden = true;
  byId("text-form").hidden = false;
  byId("text").value = shownText(clip);
  byId("text").focus();
}

// The form stays open if saving fails, so that the typed text is not lost.
export async function saveText() {
  const clip = selectedClip();
  const text = byId("text").value.trim();
  const isUnchanged = clip.captions.length === 1 && text === shownText(clip).trim();
  if (!isUnchanged) await changeClip("text", text, text ? "Text saved." : "Text no longer edited.");
  closeForms();
}

export function openSpeakerForm() {
  const clip = selectedClip();
  if (!clip || !state.overview.is_editable) return;
  closeForms();
  byId("speaker-form").hidden = false;
  byId("new-speaker").value = clip.speaker ?? "";
  byId("new-speaker").focus();
  byId("new-speaker").select();
}

export async function saveSpeaker(onAllClips) {
  const oldName = selectedClip().speaker;
  const name = byId("new-speaker").value.trim();
  if (name !== oldName && onAllClips && oldName) {
    const changes = await save("rename", { old: oldName, new: name });
    remember(changes, `Renamed on ${counted(changes.length, "clip")}.`);
  } else if (name !== oldName) {
    await changeClip("speaker", name, name ? "Speaker saved." : "Speaker no longer edited.");
  }
  closeForms();
}

// Take back the last step, and go to its clip if that is in the list.
export async function undo() {
  const changes = undoStack.pop();
  if (!changes) return;
  byId("undo").disabled = !undoStack.length;
  await save("edits", changes.map((change) => ({ ...change, old: change.new, new: change.old })));
  const index = state.clips.findIndex((clip) => changes.length === 1 && clip.id === changes[0].id);
  if (index >= 0 && index !== state.index) select(index);
  toast("Undone.");
}

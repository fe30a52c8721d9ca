// Play the selected clip, and draw its waveform. A kind of audio is "clip", "context" or "tokens".

import { byId } from "./elements.js";
import { get } from "./requests.js";

const CACHED_SOUNDS = 8;
const WAV_HEADER_BYTES = 44;
const BAR_PIXELS = 3;

const audio = byId("audio");
const canvas = byId("waveform");
const soundByKey = new Map(); // promises, with the least recently used first
let current = { clip: null, kind: "clip", sound: null };

// Return a promise of {blob, samples, seconds}. The server sends mono 16-bit WAV.
function fetchSound(clip, kind) {
  const key = `${clip.version} ${clip.position} ${kind}`;
  const download = async () => {
    const response = await get("audio", { version: clip.version, position: clip.position, kind });
    const bytes = await response.arrayBuffer();
    const samples = new Int16Array(bytes, WAV_HEADER_BYTES);
    const rate = new DataView(bytes).getUint32(24, true);
    return { blob: new Blob([bytes], { type: "audio/wav" }), samples, seconds: samples.length / rate };
  };
  const sound = soundByKey.get(key) ?? download();
  sound.catch(() => soundByKey.delete(key));
  soundByKey.delete(key);
  soundByKey.set(key, sound);
  if (soundByKey.size > CACHED_SOUNDS) soundByKey.delete(soundByKey.keys().next().value);
  return sound;
}

export function prefetch(clip) {
  if (clip?.has_audio) fetchSound(clip, "clip");
}

// Show a clip's audio, and play it if asked. `contextSeconds` is how much the kind "context" adds on each side.
export async function load(clip, { kind = "clip", play = false, contextSeconds = 0 } = {}) {
  audio.pause();
  const loading = (current = { clip, kind, contextSeconds, sound: null, playsWhenLoaded: play });
  byId("wave-message").textContent = !clip?.has_audio ? "No audio" : kind === "tokens" ? "Decoding…" : "";
  draw();
  if (!clip?.has_audio) return;
  try {
    loading.sound = await fetchSound(clip, kind);
  } catch (error) {
    loading.hasFailed = true;
    if (current === loading) byId("wave-message").textContent = error.message;
    return;
  }
  if (current !== loading) return;
  byId("wave-message").textContent = "";
  URL.revokeObjectURL(audio.src);
  audio.src = URL.createObjectURL(loading.sound.blob);
  draw();
  if (loading.playsWhenLoaded) start();
}

function start() {
  audio.play().catch(() => {}); // It fails if another clip is chosen before it starts.
}

// Play or pause one kind of the current clip's audio. Another kind than the one that is loaded starts at once.
export function toggle(kind, contextSeconds) {
  if (kind !== current.kind || current.hasFailed) load(current.clip, { kind, contextSeconds, play: true });
  else if (!current.sound) current.playsWhenLoaded = true;
  else if (audio.paused) start();
  else audio.pause();
}

// Pause whatever is playing, or go on with it. Once the audio has ended, play the clip itself.
export function playOrPause() {
  toggle(audio.ended ? "clip" : current.kind, current.contextSeconds);
}

// Return the peak of each of `count` equal parts of the samples, scaled so that the highest is 1.
function peaksOf(samples, count) {
  const peaks = new Float32Array(count);
  samples.forEach((sample, index) => {
    const part = Math.floor((index * count) / samples.length);
    peaks[part] = Math.max(peaks[part], Math.abs(sample));
  });
  const highest = Math.max(1, ...peaks);
  return peaks.map((peak) => peak / highest);
}

function draw() {
  const { clip, kind, sound } = current;
  const isPlaying = Boolean(sound) && !audio.paused;
  byId("play-label").textContent = isPlaying ? "Pause" : "Play";
  for (const other of ["context", "tokens"]) byId(other).setAttribute("aria-pressed", kind === other);
  byId("time").textContent = sound ? `${audio.currentTime.toFixed(1)} / ${sound.seconds.toFixed(1)} s` : "";

  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  if (!sound) return;
  const count = Math.floor(width / BAR_PIXELS);
  if (sound.peaks?.length !== count) sound.peaks = peaksOf(sound.samples, count);
  const clipStart = kind === "context" ? Math.min(clip.start_s, current.contextSeconds) : 0;
  const clipEnd = kind === "context" ? clipStart + (clip.seconds ?? Infinity) : Infinity;
  const style = getComputedStyle(canvas);
  const [played, unplayed] = ["--main", "--dim"].map((name) => style.getPropertyValue(name));
  const drawing = canvas.getContext("2d");
  drawing.scale(devicePixelRatio, devicePixelRatio);
  sound.peaks.forEach((peak, index) => {
    const seconds = ((index + 0.5) / count) * sound.seconds;
    const barHeight = Math.max(1, peak * (height - 14));
    drawing.globalAlpha = seconds < clipStart || seconds > clipEnd ? 0.3 : 1;
    drawing.fillStyle = seconds < audio.currentTime ? played : unplayed;
    drawing.fillRect(index * BAR_PIXELS, (height - barHeight) / 2, BAR_PIXELS - 1, barHeight);
  });
}

function drawWhilePlaying() {
  draw();
  if (!audio.paused) requestAnimationFrame(drawWhilePlaying);
}

audio.addEventListener("play", drawWhilePlaying);
audio.addEventListener("pause", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
new ResizeObserver(draw).observe(byId("wave"));
canvas.addEventListener("click", (event) => {
  if (!current.sound) return;
  audio.currentTime = (event.offsetX / canvas.clientWidth) * current.sound.seconds;
  start();
});

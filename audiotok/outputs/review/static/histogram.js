// Show a score's histogram, with the limit in force and a slider for trying another.

import { byId, element, formatDuration } from "./elements.js";
import { getJson } from "./requests.js";

let histogram = null;

function barPart(count, tallest, className) {
  const part = count > 0 && element("i", { className });
  if (part) part.style.height = `${2 + (96 * count) / tallest}%`;
  return part;
}

function limitMarker(bound) {
  const { edges } = histogram;
  const share = (histogram[bound] - edges[0]) / (edges.at(-1) - edges[0]);
  if (histogram[bound] === null || share < 0 || share > 1) return false;
  const marker = element("b", {}, element("span", {}, `${bound} ${histogram[bound]}`));
  marker.style.left = `${100 * share}%`;
  marker.style.setProperty("--shift", `${-100 * share}%`); // This keeps the label inside the card at both ends.
  return marker;
}

export async function showHistogram(score) {
  const answer = await getJson("histogram", { score });
  if (byId("score").value !== score) return; // Another score was chosen meanwhile.
  histogram = answer;
  byId("trial").hidden = !histogram;
  if (!histogram) {
    for (const id of ["bars", "lowest", "highest"]) byId(id).replaceChildren();
    byId("would-keep").textContent = "No clip has this score.";
    return;
  }
  const { edges, accepted, rejected, bound } = histogram;
  const tallest = Math.max(...accepted.map((count, index) => count + rejected[index]));
  const bars = accepted.map((count, index) => {
    const title = `${edges[index]} to ${edges[index + 1]}: ${count} accepted, ${rejected[index]} rejected`;
    return element("div", { title }, barPart(rejected[index], tallest, "bad"), barPart(count, tallest, ""));
  });
  byId("bars").replaceChildren(...bars, ...["min", "max"].map(limitMarker).filter(Boolean));
  byId("lowest").textContent = edges[0];
  byId("highest").textContent = edges.at(-1);

  const limit = histogram[bound] ?? (bound === "min" ? edges[0] : edges.at(-1));
  const distances = edges.map((edge) => Math.abs(edge - limit));
  Object.assign(byId("trial"), { max: edges.length - 1, value: distances.indexOf(Math.min(...distances)) });
  showTrial();
}

// Show what the limit that the slider points at would keep.
function showTrial() {
  const { edges, bound } = histogram;
  const edge = Number(byId("trial").value);
  byId("bars").querySelectorAll("div").forEach((bar, index) => {
    bar.className = (bound === "min" ? index < edge : index >= edge) ? "outside" : "";
  });
  const kept = element("b", {}, formatDuration(3600 * histogram.hours_kept[edge]));
  const most = formatDuration(3600 * Math.max(...histogram.hours_kept));
  const verb = edges[edge] === histogram[bound] ? "is in force, and keeps" : "would keep";
  byId("would-keep").replaceChildren(`A ${bound} of ${edges[edge]} ${verb} `, kept, ` of ${most}.`);
  byId("trial").setAttribute("aria-valuetext", byId("would-keep").textContent);
}

byId("trial").addEventListener("input", showTrial);

// Build and find the page's elements. Text always goes in as text, and never as HTML.

export function byId(id) {
  return document.getElementById(id);
}

// Return a new element with these properties. Each child is an element or a text, and a false one is left out.
export function element(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children.filter(Boolean));
  return created;
}

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatDuration(seconds) {
  if (seconds >= 3600) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 60) return `${(seconds / 60).toFixed(1)} min`;
  return `${seconds.toFixed(1)} s`;
}

export function formatScore(value) {
  if (value === null) return "–";
  return Math.abs(value) >= 100 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

let toastTimer;

// Show a message at the bottom of the page for a while. An error stays longer.
export function toast(message, isError = false) {
  Object.assign(byId("toast"), { textContent: message, className: isError ? "error" : "", hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), isError ? 10000 : 2000);
}

// Ask the server. A failed request throws an Error whose message is meant for the user.

async function request(path, options) {
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new Error("The server does not answer. Start `audiotok review` again.");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error ?? `The server failed (HTTP ${response.status}).`);
  }
  return response;
}

export function get(path, parameters = {}) {
  return request(`${path}?${new URLSearchParams(parameters)}`);
}

export async function getJson(path, parameters) {
  return (await get(path, parameters)).json();
}

export async function postJson(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await request(path, options)).json();
}

// The token lives in this tab's storage and travels in a header, so no other site can use it.

export const session = {
  admin: false,
  get token() { return sessionStorage.getItem("token"); },
  set token(value) { value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token"); },
};

export class LoggedOut extends Error {}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json" };
  const response = await fetch(`api/v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: `the head answered ${response.status}` }));
  throw response.status === 401 ? new LoggedOut(error) : new Error(error);
}

/** Parameters without a value are left out. */
export async function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return (await request(`${path}?${query}`)).json();
}

export const post = async (path, body = {}) => (await request(path, { method: "POST", body: JSON.stringify(body) })).json();

/** Calls `onEvents` with each batch, until the stream ends or `signal` aborts it. */
export async function streamEvents(signal, onEvents) {
  const reader = (await request("events", { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (pending + chunk.value).split("\n");
    pending = lines.pop();
    onEvents(lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice(6))));
  }
}

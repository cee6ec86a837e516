// Talking to the routes in demo/web/routes.py.

export const PLOTLY_URL = "draftrace/plotly.js";
const UNREACHABLE = "The server can't be reached. Check that it is still running, then try again.";

export function randomName() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** GET, or POST if there is a body. A refusal becomes an Error with the server's message. */
export async function ask(route, body) {
  const post = { method: "POST", headers: { "X-Draftrace": "1" }, body };
  const response = await fetch(`draftrace/${route}`, body === undefined ? {} : post).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({ message: UNREACHABLE }));
  throw new Error(refusal.message);
}

export function checkSize(file, limit) {
  if (file.size <= limit) return;
  const megabytes = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;
  throw new Error(`That file has ${megabytes(file.size)}, and this server takes ${megabytes(limit)}. Choose a smaller one.`);
}

/** The events of a stream. Leaving the loop closes it, which stops its job. */
export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (;;) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) return;
      const batches = (rest + value).split("\n\n");
      rest = batches.pop();
      for (const batch of batches) yield* JSON.parse(batch.slice("data: ".length));
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

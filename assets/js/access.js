// Asks the server now and then whether anything has changed, which costs the lanes far less than a Gradio event.
// A server may come back from a restart with --watch-only, or with a login. A tab that it no longer serves reloads,
// and so arrives at the watch page or the login form.

const LOADING_MS = 1000;
const CHECK_MS = 5000;
let checked = Date.now();

setInterval(async () => {
  const header = document.querySelector("#dr-engine [data-version]")?.dataset;
  if (document.hidden || window.gradio_config.auth_required) return;
  if (header?.state !== "loading" && Date.now() - checked < CHECK_MS) return;
  checked = Date.now();
  const answer = await fetch("draftrace/version", { cache: "no-store" }).catch(() => null);
  if (answer?.status === 401 || answer?.status === 403) location.reload();
  else if (answer?.ok && (await answer.text()) !== header?.version) dispatchEvent(new Event("dr-outdated"));
}, LOADING_MS);

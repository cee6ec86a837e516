// The few things that the page's controls need the browser for. See demo/ui/.

const RETRY_MS = 2000;
const BROWSER_COOKIE = "draftrace-browser";
const YEAR_SECONDS = 365 * 24 * 3600;
const KEPT = "draftrace-controls";
const TURN = ["prompt", "prediction"];
const UNCHANGED = { __type__: "update" };
let openings = 0;
let arrived = false;

/** The server keeps a browser's races under this name. As a cookie, it comes with the page's very first request. */
function nameBrowser(name) {
  // The Hub shows a Space in a frame, where a browser accepts only a partitioned cookie.
  const scope = window === top ? "SameSite=Lax" : "SameSite=None; Secure; Partitioned";
  name ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  document.cookie = `${BROWSER_COOKIE}=${name}; Path=/; Max-Age=${YEAR_SECONDS}; ${scope}`;
}
nameBrowser(document.cookie.match(`${BROWSER_COOKIE}=([^;]+)`)?.[1]);

/** A frame on another site may be refused storage, and any page's may be full. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

/** Without what a link gave. Gradio's own parameters, such as __theme, stay. */
function bareAddress() {
  const kept = new URLSearchParams([...new URLSearchParams(location.search)].filter(([name]) => name.startsWith("__")));
  return `${location.pathname}?${kept}`.replace(/\?$/, "");
}

window.draftrace = {
  invite: () => void document.getElementById("dr-invitation").showModal(),
  logOut() {
    withStorage((storage) => storage.clear());
    location.assign("logout");
  },
  nameTab(role) {
    document.title = document.title.replace(/^(Presenter · )?/, role.includes('data-role="Presenter"') ? "Presenter · " : "");
  },
  opening: (more) => void document.body.classList.toggle("dr-opening", (openings += more) > 0),
  togglePrediction() {
    if (document.body.classList.toggle("dr-predicting")) document.querySelector("#dr-prediction textarea").focus();
  },
  /**
   * What a person typed stays. An example's prediction leaves when its prompt is changed, and its schema when the
   * prompt's first line is, so that the text below that line can be replaced.
   */
  leaveExample([prompt, prediction, schema], examples, usual) {
    const typing = document.activeElement?.closest("#dr-input"); // and not opening a link or a row
    const leaves = (name, value, part) => {
      const prompts = examples.filter((each) => value && each[name] === value).map((each) => part(each.prompt));
      return typing && prompts.length > 0 && !prompts.includes(part(prompt));
    };
    return [
      leaves("prediction", prediction, (text) => text) ? "" : UNCHANGED,
      prompt && leaves("schema", schema, (text) => text.split("\n")[0]) ? usual.schema : UNCHANGED,
    ];
  },
  /** Keep the controls' values that differ from the `usual` ones. Returns the label of Settings. */
  keep(values, usual) {
    const all = Object.keys(usual).map((name, place) => [name, values[place]]);
    const changed = all.filter(([name, value]) => String(value ?? "") !== String(usual[name]));
    if (arrived) withStorage((storage) => storage.setItem(KEPT, JSON.stringify(Object.fromEntries(changed))));
    const count = changed.filter(([name]) => !TURN.includes(name)).length;
    return { ...UNCHANGED, label: count ? `Settings · ${count} changed` : "Settings" };
  },
  /** The controls as this tab left them, unless a link has set them. */
  restore(values, usual) {
    const link = new URLSearchParams(`${location.search}&${location.hash.slice(1)}`);
    const linked = [...Object.keys(usual), "earlier"].some((name) => link.has(name));
    const kept = linked ? null : withStorage((storage) => JSON.parse(storage.getItem(KEPT)));
    // The server now has the link's conversation. A reload must go on from there, and not open the link again.
    history.replaceState(null, "", bareAddress());
    arrived = true;
    if (!kept) {
      window.draftrace.keep(values, usual);
      return Object.keys(usual).map(() => UNCHANGED);
    }
    return Object.keys(usual).map((name) => kept[name] ?? (TURN.includes(name) ? UNCHANGED : usual[name]));
  },
  reveal(id) {
    const part = document.getElementById(id);
    requestAnimationFrame(() => part.textContent.trim() && part.scrollIntoView({ block: "nearest" }));
  },
  save(file) {
    if (file) Object.assign(document.createElement("a"), { href: file.url, download: file.orig_name }).click();
  },
  // Browsers offer the clipboard only to secure pages, so the link is shown as well.
  copy: (text) => void (text && navigator.clipboard?.writeText(text).catch(() => {})),
  /** At a booth. A new page under a new name can hold nothing of the last visitor, whatever controls are added. */
  async startAfresh() {
    document.body.style.display = "none";
    navigator.clipboard?.writeText("").catch(() => {});
    // The browser's own error page would never try again.
    while (!(await fetch(bareAddress()).catch(() => null))?.ok) await new Promise((go) => setTimeout(go, RETRY_MS));
    nameBrowser();
    localStorage.clear();
    sessionStorage.clear();
    location.replace(bareAddress());
  },
};

// A long link differs from the page's address only by its fragment, for which a browser loads nothing.
addEventListener("hashchange", () => location.hash.startsWith("#prompt=") && location.reload());

// The second click of a double click would land on whichever button has taken the place of the first.
// And while a race is being opened, Enter would act on the one before.
const isUnmeant = (event) => (event.type === "click" ? event.detail > 1 : event.key === "Enter" && openings > 0);
for (const type of ["click", "keypress"]) {
  const hold = (event) => {
    if (!isUnmeant(event) || !event.target.closest?.("#dr-ask, #dr-examples > button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, hold, true);
}

// The header: what the engine is doing, and the presenter's tools.
import { make, setText } from "./dom.js";
import { ask } from "./server.js";

const POLL_MS = { loading: 700, other: 4000 };

export class Header {
  constructor(onError) {
    this.find = (name) => document.getElementById(`dr-${name}`);
    this.find("theme").addEventListener("click", () => document.body.classList.toggle("dark"));
    this.find("stage").addEventListener("click", (event) => {
      event.target.ariaPressed = document.body.classList.toggle("dr-stage");
    });
    this.find("invite").addEventListener("click", () => this.find("invitation").showModal());
    this.find("pair").addEventListener("change", (event) => {
      ask("pair", JSON.stringify({ pair: event.target.value })).then(() => this.poll(), onError);
    });
  }

  async poll() {
    try {
      this.status = await (await ask("status")).json();
      this.show(this.status);
    } catch (error) {
      this.show({ state: "failed", message: error.message });
    }
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.poll(), POLL_MS[this.status?.state] ?? POLL_MS.other);
    return this.status;
  }

  show({ state, message, notes, fraction, presenter, pair, pairs = {}, watch_url: watchUrl }) {
    document.body.dataset.engine = state;
    setText(this.find("models"), notes ? `${message}. ${notes}` : message);
    this.find("models").classList.toggle("dr-error", state === "failed");
    this.find("loading").hidden = state !== "loading";
    // Never indeterminate: that animation would take CPU from the measurements at load.
    this.find("loading").value = fraction ?? 0;

    const choice = this.find("pair");
    choice.hidden = !presenter || Object.keys(pairs).length < 2;
    if (!choice.length) {
      for (const [name, expect] of Object.entries(pairs)) {
        choice.append(Object.assign(make("option", "", expect ? `${name}: ${expect}` : name), { value: name }));
      }
    }
    if (document.activeElement !== choice) choice.value = pair;

    this.find("invite").hidden = !watchUrl;
    const link = this.find("invitation").querySelector("a");
    if (watchUrl && !link.href) {
      Object.assign(link, { href: watchUrl, textContent: watchUrl });
      this.find("invitation").querySelector("img").src = "draftrace/qr.svg";
    }
  }
}

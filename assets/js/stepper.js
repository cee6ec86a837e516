// Walks through a finished race: propose, verify, keep, roll back.
import { make, setText, visible } from "./dom.js";

const [PROPOSE, VERIFY, KEEP, ROLL_BACK, STAGES] = [0, 1, 2, 3, 4];

function chip(text, state, origin) {
  const node = make("span", `dr-chip dr-${state}`, visible(text) || "∎");
  if (origin) node.dataset.origin = origin;
  return node;
}

export class Stepper {
  constructor(box) {
    this.find = (selector) => box.querySelector(selector);
    this.rounds = [];
    this.find(".dr-back").addEventListener("click", () => this.go(this.place - 1));
    this.find(".dr-next").addEventListener("click", () => this.go(this.place + 1));
    this.find(".dr-round").addEventListener("input", (event) => this.go(STAGES * event.target.value));
  }

  load(events) {
    let text = "";
    let cached = 0;
    this.rounds = [];
    for (const { step, walk } of events) {
      if (walk) this.rounds.push({ step, walk, before: text.slice(-32), cached });
      text = text.slice(-32) + (step.tokens ?? []).map((token) => token.text).join("");
      cached = step.target_cache ?? 0;
    }
    this.longest = Math.max(1, ...this.rounds.map(({ step, cached }) => cached + 1 + (step.guesses?.length ?? 0)));
    this.find(".dr-round").max = Math.max(0, this.rounds.length - 1);
    this.find(".dr-strip").replaceChildren();
    setText(this.find(".dr-round-name"), "");
    setText(this.find(".dr-told"), "This race ended before its first round.");
    this.go(0);
  }

  go(place) {
    this.place = Math.max(0, Math.min(place, STAGES * this.rounds.length - 1));
    const number = Math.floor(this.place / STAGES);
    const stage = this.place % STAGES;
    if (!this.rounds.length) return;
    const { step, walk, before, cached } = this.rounds[number];
    const { guesses = [], tokens = [], kept = 0 } = step;

    const guessed = guesses.map((guess, at) => {
      if (stage < KEEP) return chip(guess.text, stage === VERIFY ? "checked" : "proposed");
      return at < kept ? chip(guess.text, "kept", guess.source) : chip(guess.text, "dropped");
    });
    const own = stage < KEEP ? [] : tokens.slice(kept).map((token) => chip(token.text, "kept", token.origin));
    const chips = [...guessed.slice(0, stage === ROLL_BACK ? kept : undefined), ...own];
    this.find(".dr-strip").replaceChildren(make("span", "dr-before", `…${visible(before)}`), ...chips);

    const widest = stage === PROPOSE ? cached : cached + 1 + guesses.length;
    this.showCache("target", stage === ROLL_BACK ? step.target_cache : widest);
    this.showCache("draft", stage === ROLL_BACK ? step.draft_cache : step.draft_cache_peak);
    [...this.find(".dr-stages").children].forEach((item, at) => (item.ariaCurrent = at === stage ? "step" : null));
    this.find(".dr-round").value = number;
    setText(this.find(".dr-round-name"), `Round ${number + 1} of ${this.rounds.length}`);
    setText(this.find(".dr-told"), walk[stage]);
  }

  showCache(name, length = 0) {
    this.find(`progress[data-cache=${name}]`).value = length / this.longest;
    setText(this.find(`output[data-cache=${name}]`), `${length} tokens`);
  }
}

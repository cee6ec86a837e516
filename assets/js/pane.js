// One lane's text and figures. Steps are only ever appended, so a long race costs no more per step.
import { counted, make, setText, visible, withData } from "./dom.js";

const ENDINGS = { eos: "", stop: ", to a stop text", length: ", to the limit", context: ", context full", stopped: ", stopped" };
const TAB = "    ";
const FIGURES = ["seconds", "tokens/s"];

/** Text has room for one branch: the one that would have gone on from the last guess kept. */
function rejectedBranch(guesses, kept) {
  const branch = [kept - 1];
  guesses.forEach((guess, place) => (guess.parent ?? place - 1) === branch.at(-1) && branch.push(place));
  return branch.slice(1);
}

export class Pane {
  /** `origins` names those who may write a token, other than the target alone. */
  constructor(section, inspector, origins) {
    this.section = section;
    this.origins = origins;
    this.text = section.querySelector(".dr-text");
    this.phase = section.querySelector(".dr-phase");
    this.legend = section.querySelector(".dr-legend");
    this.bar = section.querySelector("progress");
    this.values = FIGURES.map((name) => {
      const value = make("dd", "", "–");
      section.querySelector("dl").append(make("div", "", value, make("dt", "", name)));
      return value;
    });
    this.inspector = inspector;
    inspector.attach(this.text);
    new ResizeObserver(() => this.following && (this.text.scrollTop = this.text.scrollHeight)).observe(this.text);
    this.text.addEventListener("scroll", () => {
      // Our own scrolling only goes down, so a move up is the reader's.
      const { scrollTop, scrollHeight, clientHeight } = this.text;
      if (scrollHeight - scrollTop - clientHeight < 8) this.following = true;
      else if (scrollTop < this.scrolled) this.following = false;
      this.scrolled = scrollTop;
    });
  }

  reset(start) {
    Object.assign(this, { start, shown: 0, tokens: 0, rounds: [], read: 0, following: true, scrolled: 0 });
    Object.assign(this, { firstClock: null, lastClock: 0, ended: false, tail: "", line: null });
    Object.assign(this, { passes: 0, counts: {}, rejectedPredictions: 0 });
    for (const part of [this.text, this.phase, this.legend]) part.replaceChildren();
    for (const value of this.values) setText(value, "–");
    this.bar.value = 0;
    delete this.section.dataset.phase;
  }

  /** Show the steps up to this time on the lane's clock. Returns those that are new. */
  advance(events, clock) {
    const before = this.shown;
    while (this.shown < events.length && events[this.shown].step.clock <= clock) this.add(events[this.shown++]);
    if (this.shown > before) this.showLegend();
    if (this.shown > before && this.following) this.text.scrollTop = this.text.scrollHeight;
    const decoding = this.lastClock - this.firstClock;
    // In tenths, a very short race's times would seem to disagree with its verdict.
    setText(this.values[0], this.ended ? this.lastClock.toFixed(this.lastClock < 1 ? 2 : 1) : clock.toFixed(1));
    setText(this.values[1], this.tokens > 1 && decoding > 0 ? ((this.tokens - 1) / decoding).toFixed(1) : "–");
    const { prompt_tokens: prompt, max_new_tokens: cap } = this.start;
    this.bar.value = this.ended ? 1 : this.tokens ? this.tokens / cap : this.read / prompt;
    this.section.dataset.phase = this.ended ? "ended" : this.tokens ? "decode" : "prefill";
    setText(this.phase, this.tokens ? this.tally : `Prefill: ${this.read} of ${prompt} prompt tokens`);
    return events.slice(before, this.shown);
  }

  get tally() {
    return `${counted(this.tokens, "token")} in ${counted(this.passes, "pass", "passes")}`;
  }

  /** Only the colours that are in the text. */
  showLegend() {
    const present = Object.keys(this.origins).filter((origin) => origin in this.counts);
    const entries = present.map((origin) => {
      const tally = origin === "prediction" ? `: ${this.counts[origin]} kept, ${this.rejectedPredictions} rejected` : "";
      return withData(make("span", "", this.origins[origin] + tally), { origin });
    });
    this.legend.replaceChildren(...entries);
  }

  finish(reason, difference) {
    setText(this.phase, this.tally + ENDINGS[reason]);
    this.text.querySelectorAll(".dr-token")[difference]?.classList.add("dr-differs");
  }

  add(event) {
    const { kind, clock, tokens = [], guesses = [], kept = 0, target_cache: cached = 0 } = event.step;
    const { rounds } = this;
    if (kind === "round") rounds.push({ event, number: rounds.length + 1, before: this.tail, cached: this.read });
    if (kind !== "draft_prefill") this.read = cached;
    this.tail = this.tail.slice(-32) + tokens.map(({ text }) => text).join("");
    const facts = (origin, guess, target, why) => ({ origin, round: rounds.length, draft: guess?.draft, target, why });
    const write = (token, place) => {
      this.counts[token.origin] = (this.counts[token.origin] ?? 0) + 1;
      this.write(token, facts(token.origin, guesses[place], token.target, event.tokens[place]));
    };
    tokens.slice(0, kept).forEach(write);
    for (const place of rejectedBranch(guesses, kept)) {
      const guess = guesses[place];
      // Drawn by CSS, so that a rejected guess is never copied or searched as part of the answer.
      const struck = withData(make("s", "dr-rejected"), { text: visible(guess.text) });
      this.append(struck, guess.text, facts("rejected", guess, guess.target, event.guesses[place]));
    }
    if (tokens[kept]) write(tokens[kept], kept);
    const mispredicted = guesses.slice(kept).filter(({ source }) => source === "prediction").length;
    if (mispredicted) this.counts.prediction ??= 0;
    this.rejectedPredictions += mispredicted;
    if (tokens.length) {
      this.passes += 1;
      this.tokens += tokens.length;
      this.firstClock ??= clock;
      this.lastClock = clock;
    }
    this.ended = event.last;
  }

  /** Each line is an element, so that a long line of code wraps beneath its own indentation. */
  write({ text, origin }, facts) {
    text.split(/(?<=\n)/).forEach((part, place) => {
      this.append(withData(make("span", place ? "" : "dr-token", part), { origin }), text, facts);
      const indent = this.line.textContent.match(/^[ \t]*/)[0].replaceAll("\t", TAB).length;
      if (indent > 1) this.line.style.setProperty("--indent", `${indent + TAB.length}ch`);
      if (part.endsWith("\n")) this.line = null;
    });
  }

  append(node, text, facts) {
    this.line ??= this.text.appendChild(make("div"));
    this.line.append(node);
    this.inspector.describe(node, { ...facts, text });
  }
}

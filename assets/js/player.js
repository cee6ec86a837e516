// Plays a race's events on one display clock, which runs at a constant rate to the very end.
// Shown as computed, the loser would double its pace the moment that the winner finished.
import { Charts } from "./charts.js";
import { fillTable, setText } from "./dom.js";
import { Inspector } from "./inspector.js";
import { Pane } from "./pane.js";
import { Stepper } from "./stepper.js";

export const LANES = ["autoregressive", "speculative"];
const TICK_MS = 66;
const LIVE_RATE = 0.5;
const LIVE_LABEL = "Live, at half speed: the lanes take turns at the CPU, and each clock counts only its own work.";
const BUFFER_MS = 900; // lanes arrive in turns, so a live race starts a little behind them

export class Player {
  constructor(root, plotlyUrl) {
    this.root = root;
    this.find = (selector) => root.querySelector(selector);
    this.inspector = new Inspector(this.find(".dr-inspector"));
    this.panes = LANES.map((lane) => new Pane(this.find(`[data-lane=${lane}]`), this.inspector));
    this.charts = new Charts(root, plotlyUrl);
    this.stepper = new Stepper(this.find(".dr-stepper"));
    this.find(".dr-replay").addEventListener("click", () => this.replay());
    this.find(".dr-pause").addEventListener("click", () => this.pause(!this.paused));
    this.find(".dr-rate").addEventListener("change", () => {
      if (this.race?.end && this.playing) this.useChosenRate();
    });
    this.find(".dr-show-rejected").addEventListener("change", (event) => {
      root.classList.toggle("dr-with-rejected", event.target.checked);
    });
  }

  get playing() {
    return this.root.dataset.state === "racing";
  }

  /** Take one event of a race that is being run. */
  accept(event) {
    if (event.type === "start") {
      this.race = { start: event, lanes: { autoregressive: [], speculative: [] } };
      this.rewind(LIVE_RATE, LIVE_LABEL, BUFFER_MS);
    } else if (event.type === "step") {
      this.race.lanes[event.lane].push(event);
    } else if (event.type === "end") {
      this.race.end = event;
      this.find(".dr-replay").disabled = false;
    }
  }

  /** Play a whole race. */
  load(events, label) {
    events.forEach((event) => this.accept(event));
    this.race.label = label;
    this.replay();
  }

  replay() {
    this.rewind(1, "", 0);
    this.useChosenRate();
  }

  skipToEnd() {
    this.pause(false);
    this.clock = Infinity;
    this.tick();
  }

  pause(paused) {
    this.paused = paused;
    setText(this.find(".dr-pause"), paused ? "Resume" : "Pause");
  }

  /** The race will get no more events, and no verdict. */
  abandon() {
    if (!this.playing || this.race.end) return;
    clearInterval(this.timer);
    this.root.dataset.state = "idle";
    this.find(".dr-pause").disabled = true;
    this.showVerdict({});
  }

  say(message, isError = false) {
    const status = this.find(".dr-status");
    setText(status, message);
    status.classList.toggle("dr-error", isError);
  }

  /** The record, put together again from its steps. */
  record() {
    const record = { ...this.race.end.record };
    for (const lane of LANES) record[lane] = { ...record[lane], steps: this.race.lanes[lane].map(({ step }) => step) };
    return JSON.stringify(record);
  }

  useChosenRate() {
    const choice = this.find(".dr-rate").selectedOptions[0];
    this.rate = Number(choice.value);
    this.say(`${this.race.label ?? "Replay"} · ${choice.text.toLowerCase()}`);
  }

  rewind(rate, label, delay) {
    Object.assign(this, { rate, delay, clock: 0, stale: true, tickedAt: performance.now() });
    this.root.dataset.state = "racing";
    this.inspector.hide();
    this.panes.forEach((pane) => pane.reset(this.race.start));
    const { prompt } = this.race.start;
    this.showVerdict({ headline: "Racing…", explanation: `“${prompt.slice(0, 200)}${prompt[200] ? "…" : ""}”` });
    this.say(label);
    this.pause(false);
    this.find(".dr-pause").disabled = false;
    this.find(".dr-replay").disabled = !this.race.end;
    clearInterval(this.timer);
    this.timer = setInterval(() => this.tick(), TICK_MS);
    this.root.dispatchEvent(new CustomEvent("rewound"));
  }

  /** How far the display clock may go: never past what both lanes have reached. */
  horizon() {
    const lasts = LANES.map((lane) => this.race.lanes[lane].at(-1));
    const open = this.race.end ? [] : lasts.filter((event) => !event?.last);
    const clocks = (events) => events.map((event) => event?.step.clock ?? 0);
    return open.length ? Math.min(...clocks(open)) : Math.max(...clocks(lasts));
  }

  tick() {
    const now = performance.now();
    const horizon = this.horizon();
    const elapsed = this.paused ? 0 : now - this.tickedAt;
    this.tickedAt = now;
    if (this.delay > 0) this.delay -= horizon > 0 ? elapsed : 0;
    else this.clock += (this.rate * elapsed) / 1000;
    this.clock = Math.min(this.clock, horizon);

    const lanes = LANES.map((lane) => this.race.lanes[lane]);
    this.panes.forEach((pane, place) => (this.stale = pane.advance(lanes[place], this.clock) || this.stale));
    if (this.race.end && this.clock >= horizon) {
      this.charts.update(...lanes, true);
      this.finish(this.race.end);
    } else if (this.stale && this.charts.due) {
      this.stale = false;
      this.charts.update(...lanes.map((events, place) => events.slice(0, this.panes[place].shown)), false);
    }
  }

  finish(end) {
    clearInterval(this.timer);
    this.root.dataset.state = "ended";
    this.find(".dr-pause").disabled = true;
    this.panes.forEach((pane, place) => pane.finish(end.record[LANES[place]].finish_reason, end.difference));
    this.showVerdict(end.verdict);
    fillTable(this.find(".dr-lanes"), end.table);
    this.charts.showFinal(end.charts);
    this.stepper.load(this.race.lanes.speculative);
    if (this.find(".dr-status").textContent === LIVE_LABEL) this.say("Point at any token to see how it was decided.");
    this.root.dispatchEvent(new CustomEvent("ended", { detail: end }));
  }

  showVerdict({ outcome = "", headline = "", sameness = "", identical = "", explanation = "" }) {
    Object.assign(this.find(".dr-verdict").dataset, { outcome, identical });
    setText(this.find(".dr-headline"), headline);
    setText(this.find(".dr-sameness"), sameness);
    setText(this.find(".dr-explanation"), explanation);
  }
}

// Plays a race's events on one display clock, which runs at a constant rate to the very end.
// Shown as computed, the loser would double its pace the moment that the winner finished.
// The events are defined in demo/view/events.py.
import { Charts } from "./charts.js";
import { fillTable, make, setText } from "./dom.js";
import { Inspector } from "./inspector.js";
import { Pane } from "./pane.js";
import { Panels } from "./panels.js";
import { Stepper } from "./stepper.js";
import { Timeline } from "./timeline.js";

const LANES = ["autoregressive", "speculative"];
const TICK_MS = 66;
const LIVE_TICK_MS = 200; // each frame takes CPU from the lanes; at half speed this is a tenth of a second of theirs
const TREE_MS = 700; // long enough to take a tree in
export const LIVE_RATE = 0.5;
const LIVE_NOTE = "Playing at half speed: the lanes alternate on the CPU.";
export const BUFFER_MS = 900; // the lanes alternate, so a live race starts a little behind them
const VERDICT_ENDINGS = { true: ", with the same text.", false: ", with a different text.", null: "." };

export class Player {
  constructor(root, plotlyUrl) {
    this.root = root;
    this.find = (selector) => root.querySelector(selector);
    const origins = JSON.parse(root.dataset.origins);
    this.inspector = new Inspector(this.find(".dr-inspector"), origins);
    this.panes = LANES.map((lane) => new Pane(this.find(`.dr-pane[data-lane=${lane}]`), this.inspector, origins));
    this.panes.forEach(({ text }, place) => {
      text.addEventListener("click", ({ target }) => this.showRound(LANES[place], this.inspector.roundOf(target) - 1));
    });
    this.panels = new Panels(root);
    this.timeline = new Timeline(this.find(".dr-timeline"), LANES, (lane, round) => {
      if (this.showRound(lane, round)) this.panels.reveal("tree");
    });
    this.charts = new Charts(root, plotlyUrl);
    this.stepper = new Stepper(this.find(".dr-stepper"), this.inspector);
    this.mayScroll = true; // to the verdict, when it is below the fold
    this.speed = this.find(".dr-rate");
    this.find(".dr-replay").addEventListener("click", () => this.replay());
    this.find(".dr-pause").addEventListener("click", () => this.pause(!this.paused));
    root.addEventListener("skip", () => this.seek(Infinity));
    for (const type of ["pointerdown", "keydown", "wheel"]) {
      addEventListener(type, () => (this.untouchedSinceEnd = false), { capture: true, passive: true });
    }
    this.find(".dr-show-rejected").addEventListener("change", (event) => {
      root.classList.toggle("dr-with-rejected", event.target.checked);
    });
    // The CSS fits the race into what is left of the first screen.
    const measure = () => {
      root.style.setProperty("--dr-top", `${root.getBoundingClientRect().top + scrollY}px`);
      if (this.untouchedSinceEnd) this.revealVerdict(); // buttons appear above the player once a race has ended
    };
    const moved = new ResizeObserver(() => requestAnimationFrame(measure));
    for (let box = root; box; box = box.parentElement) moved.observe(box);
  }

  get playing() {
    return this.root.dataset.state === "racing";
  }

  /** Take one event. A start that names a recording plays at the chosen speed, and any other is live. */
  accept(event) {
    if (event.type === "start") {
      const guesser = LANES.findLast((lane) => event.lanes[lane].guesses);
      this.race = { start: event, guesser, lanes: { autoregressive: [], speculative: [] } };
      this.introduce(event);
      this.showIdea(event.duel);
      this.rewind(!event.recording);
    } else if (event.type === "step" && this.race) {
      this.race.lanes[event.lane].push(event);
    } else if (event.type === "end" && this.race) {
      this.race.end = event;
      if (typeof event.until === "number") this.cut(event.until);
      else if (!this.live) this.timeline.scale(this.horizon());
    } else if (event.type === "chart") {
      this.clear();
      this.root.dataset.state = "chart";
      this.showIdea(event.duel);
      setText(this.find(".dr-finale figcaption"), event.text);
      this.charts.show({ finale: event.chart });
    }
  }

  /** Back to the empty player, with nothing left of the last race. */
  clear() {
    clearInterval(this.timer);
    this.race = null;
    this.showIdea(null);
    this.root.dataset.state = "idle";
    for (const part of this.root.querySelectorAll(".dr-question, .dr-earlier")) part.hidden = true;
    for (const part of this.root.querySelectorAll("#dr-prompt, .dr-about, .dr-earlier :is(span, dl)")) setText(part, "");
    this.find(".dr-about").title = "";
    this.wipe();
    this.charts.reset();
    this.showVerdict({});
    this.say("");
  }

  wipe() {
    this.inspector.hide();
    this.panes.forEach((pane) => pane.reset(this.race?.start));
    this.timeline.reset();
    this.stepper.reset(this.panes[LANES.indexOf(this.race?.guesser)]?.rounds ?? []);
  }

  replay() {
    this.rewind(false);
    this.timeline.scale(this.horizon());
  }

  /** Jump ahead to this time on the lanes' clocks, or as near as the events reach. */
  seek(clock) {
    if (!this.playing) return;
    Object.assign(this, { clock: Math.max(clock, this.clock), delay: 0 });
    this.pause(false);
    this.tick();
  }

  pause(paused) {
    this.paused = paused;
    setText(this.find(".dr-pause"), paused ? "Resume" : "Pause");
    this.root.classList.toggle("dr-paused", paused && !this.live); // so that Resume shows
  }

  /** The race will get no more events, and no verdict. */
  abandon(message) {
    if (this.playing && !this.race.end) {
      this.halt("broken");
      this.showVerdict({ headline: "The race was broken off." });
    }
    if (message) this.say(message, true);
  }

  say(message, isError = false) {
    const status = this.find(".dr-status");
    setText(status, message);
    status.classList.toggle("dr-error", isError);
  }

  /** The engine runs ahead of the display. A race that was stopped ends where the room saw it stop. */
  cut(clock) {
    const { lanes } = this.race;
    for (const lane of LANES) lanes[lane] = lanes[lane].filter(({ step }) => step.clock <= clock);
    this.rewind(this.live);
    this.seek(Infinity);
  }

  introduce({ prompt, earlier, lanes, about, recording }) {
    setText(this.find("#dr-prompt"), prompt);
    this.find(".dr-question").hidden = false;
    this.find(".dr-asked").open = false;
    setText(this.find(".dr-about"), (this.find(".dr-about").title = recording || about));
    const turns = this.find(".dr-earlier");
    Object.assign(turns, { hidden: !earlier, open: false });
    setText(turns.querySelector("span"), earlier?.summary ?? "");
    const said = (earlier?.messages ?? []).flatMap(([role, text]) => [make("dt", "", role), make("dd", "", text)]);
    turns.querySelector("dl").replaceChildren(...said);
    for (const lane of LANES) {
      for (const name of this.root.querySelectorAll(`[data-lane=${lane}] .dr-name`)) setText(name, lanes[lane].label);
      setText(this.find(`[data-lane=${lane}] .dr-method`), lanes[lane].about);
      this.find(`.dr-track[data-lane=${lane}]`).classList.toggle("dr-flat", !lanes[lane].guesses);
    }
    this.root.classList.toggle("dr-no-guesses", !this.race.guesser);
  }

  rewind(live) {
    Object.assign(this, { live, delay: live ? BUFFER_MS : 0, clock: 0, stale: true, tickedAt: performance.now() });
    this.treeDrawnAt = -Infinity;
    const { start } = this.race;
    this.root.dataset.state = "racing";
    this.root.classList.toggle("dr-measuring", live);
    this.wipe();
    this.charts.reset(LANES.map((lane) => start.lanes[lane].label), LANES.indexOf(this.race.guesser));
    this.showVerdict({ headline: "Racing…" });
    this.showBadge(start.recording ? "Recording" : live ? "Live" : "Replay");
    this.say(live ? LIVE_NOTE : "");
    this.pause(false);
    clearInterval(this.timer);
    this.timer = setInterval(() => this.tick(), live ? LIVE_TICK_MS : TICK_MS);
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
    else this.clock += ((this.live ? LIVE_RATE : this.speed.value) * elapsed) / 1000;
    this.clock = Math.min(this.clock, horizon);

    const lanes = LANES.map((lane) => this.race.lanes[lane]);
    this.panes.forEach((pane, place) => {
      for (const { step } of pane.advance(lanes[place], this.clock)) {
        this.timeline.add(place, step);
        this.stale = true;
      }
    });
    if (this.race.end && this.clock >= horizon) return this.finish(this.race.end);
    if (now - this.treeDrawnAt > TREE_MS && this.stepper.showLatest()) this.treeDrawnAt = now;
    if (this.stale && this.charts.due) {
      this.stale = false;
      this.charts.update(lanes.map((events, place) => events.slice(0, this.panes[place].shown)), false);
    }
  }

  finish(end) {
    this.halt("ended");
    this.panes.forEach((pane, place) => pane.finish(end.record[LANES[place]].finish_reason, end.difference));
    this.timeline.scale(this.horizon());
    this.showVerdict(end.verdict);
    fillTable(this.find(".dr-lanes"), end.table);
    this.charts.update(LANES.map((lane) => this.race.lanes[lane]), true);
    this.charts.show(end.charts);
    this.stepper.showMostTelling();
    this.untouchedSinceEnd = true;
    this.revealVerdict();
    this.root.dispatchEvent(new Event("ended"));
  }

  /** Unless the reader has scrolled away from the race. */
  revealVerdict() {
    const verdict = this.find(".dr-verdict");
    const { top, height } = this.find(".dr-panes").getBoundingClientRect();
    const watching = height && top < innerHeight && this.root.dataset.state === "ended";
    const covered = parseFloat(getComputedStyle(document.documentElement).scrollPaddingBottom) || 0; // by a fixed bar
    const below = verdict.getBoundingClientRect().bottom - this.find("[data-panel=reasons]").offsetHeight > innerHeight - covered;
    if (this.mayScroll && watching && below) verdict.scrollIntoView({ block: "nearest" });
  }

  halt(state) {
    clearInterval(this.timer);
    this.root.dataset.state = state;
    this.pause(false);
    if (this.live) this.showBadge("Ended");
    if (this.find(".dr-status").textContent === LIVE_NOTE) this.say("");
  }

  /** Take the tree to one of this lane's rounds. Returns whether it could. */
  showRound(lane, round) {
    const can = this.root.dataset.state === "ended" && lane === this.race.guesser && round >= 0;
    if (can) this.stepper.goToRound(round);
    return can;
  }

  /** A step of the tour has a title and an idea, which stay for as long as its race does. */
  showIdea(duel) {
    [...this.find(".dr-idea").children].forEach((part, place) => setText(part, duel?.[place] ?? ""));
  }

  showBadge(kind) {
    const badge = this.find(".dr-badge");
    setText(badge, (badge.dataset.kind = kind));
  }

  showVerdict({ outcome = "", headline = "", sameness = "", identical = "", explanation = "", caveat = "" }) {
    this.find(".dr-verdict").dataset.outcome = outcome;
    setText(this.find(".dr-headline"), headline);
    setText(this.find(".dr-ending"), VERDICT_ENDINGS[identical] ?? "");
    setText(this.find(".dr-caveat"), caveat);
    setText(this.find(".dr-sameness"), sameness);
    setText(this.find(".dr-explanation"), explanation);
  }
}

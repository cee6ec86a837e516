// Running and stopping races on the server, and feeding them to the player.
import { ask, eventsOf, randomName } from "./server.js";

const CONNECTION_LOST = "The connection to the server was lost. Run again.";

export class Races {
  constructor(player) {
    this.player = player;
    this.visit = randomName();
    this.current = null; // the run whose events the player follows
    this.requests = Promise.resolve();
  }

  /** Requests go one after another, so that a Stop can't overtake or trail the Run beside it. */
  inTurn(route, content) {
    const answer = this.requests.then(() => ask(route, JSON.stringify({ visit: this.visit, ...content })));
    this.requests = answer.catch(() => {});
    return answer;
  }

  async run(prompt, settings, measureFirst) {
    const run = { held: measureFirst ? [] : null };
    const response = await this.inTurn("race", { prompt, settings });
    this.leave();
    this.current = run;
    let last = null;
    for await (const event of eventsOf(response)) {
      if (this.current !== run) return;
      last = event;
      this.handle(run, event);
    }
    if (this.current !== run) return;
    this.current = null;
    if (last?.type === "end") return this.conclude(run);
    this.player.abandon();
    if (last?.type !== "cancelled") throw new Error(last?.type === "error" ? last.message : CONNECTION_LOST);
  }

  handle(run, event) {
    if (event.message) {
      if (event.type === "notice") run.notice = event.message;
      this.player.say(event.message, event.type === "notice");
    } else if (run.held) {
      run.held.push(event);
      this.player.say(`Measuring first: ${run.held.length} steps so far. The race then plays at true speed.`);
    } else {
      this.player.accept(event);
      run.race = Object.assign(this.player.race, { ours: true });
    }
  }

  async conclude(run) {
    if (run.held) {
      this.player.find(".dr-rate").value = "1";
      this.player.load(run.held, "Measured a moment ago");
      this.player.race.ours = true;
    }
    if (run.stoppedAt !== undefined) await this.cut(run.race ? run.stoppedAt : Infinity);
    else if (run.notice) this.player.skipToEnd();
    if (run.notice) this.player.say(run.notice, true);
  }

  async stop() {
    await this.requests;
    const { player, current: run } = this;
    if (run) {
      run.stoppedAt = run.race ? player.clock : 0;
      if (run.race) player.pause(true);
      await this.inTurn("stop");
    } else if (player.playing) {
      // A replay only pauses: cutting it would lose the rest of a race that was shown whole.
      player.pause(true);
      if (player.race.ours && !player.race.listed) await this.cut(player.clock);
    }
  }

  /** The engine runs ahead of the display. End the race where the viewer saw it stop. */
  async cut(clock) {
    const { player } = this;
    const { race } = player;
    const { events } = await (await ask(`open?until=${clock}`, player.record())).json();
    if (player.race !== race) return;
    player.load(events);
    player.race.ours = true;
    player.skipToEnd();
    player.say("Stopped. The lanes are compared on the tokens that both reached.");
  }

  /** Stop following the current run, if there is one. */
  leave() {
    if (this.current?.race) this.player.abandon();
    this.current = null;
  }
}

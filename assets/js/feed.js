// Reads a job's events from the server. This takes none of Gradio's slots, and picks up after a lost connection.
// In the queue the server ends the stream now and then, and opening it again is what keeps this tab's place.

const RETRIES = 90; // a visitor's race is long over by then
const RETRY_MS = 1000;
const LAST_EVENTS = ["end", "chart", "error", "cancelled"];
const LOST = { type: "error", message: "The connection to the server was lost. Run again." };
const RETRYING = { type: "retrying", message: "The connection to the server was lost. Trying again…" };

export class Feed {
  constructor(job, onEvents) {
    Object.assign(this, { job, onEvents, had: 0, failures: 0 });
    this.read();
  }

  /** Read whatever is new. */
  read() {
    this.close();
    this.source = new EventSource(`draftrace/follow?${new URLSearchParams({ job: this.job, from: this.had })}`);
    this.source.onmessage = ({ data }) => {
      const events = JSON.parse(data);
      if (this.failures) this.onEvents([{ type: "resumed" }]);
      this.failures = 0;
      this.had += events.filter(({ type }) => type !== "waiting").length; // a place in the queue isn't the job's own
      if (events.some(({ type }) => LAST_EVENTS.includes(type))) {
        this.ended = true;
        this.close();
      }
      this.onEvents(events);
    };
    this.source.onerror = () => {
      if (this.ended) return this.close(); // Stop added no other ending
      this.source.close();
      this.retry = setTimeout(() => this.resume(), RETRY_MS);
    };
  }

  /** An EventSource doesn't say why it failed, and only our own server knows that the job is gone. */
  async resume() {
    const { source } = this;
    const answer = await fetch(source.url).catch(() => null);
    answer?.body?.cancel();
    if (this.source !== source) return;
    this.close();
    if (answer?.status === 404 || (!answer?.ok && ++this.failures > RETRIES)) return this.onEvents([LOST]);
    if (!answer?.ok) this.onEvents([RETRYING]);
    this.read();
  }

  /** If this is the presenter's tab, the room's screens play the race again too. Returns why they can't. */
  async replayed() {
    const asked = fetch(`draftrace/replay?${new URLSearchParams({ job: this.job })}`, { method: "POST" });
    return asked.then(async (answer) => answer.status === 404 && (await answer.json()).message).catch(() => null);
  }

  close() {
    clearTimeout(this.retry);
    this.source?.close();
    this.source = null;
  }
}

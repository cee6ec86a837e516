// The player as a Gradio component. Its props and events are described in demo/ui/player.py.
/* global element, props, trigger, watch */
import { keepBooth } from "./booth.js";
import { setText } from "./dom.js";
import { Feed } from "./feed.js";
import { Player } from "./player.js";

const player = new Player(element.querySelector(".dr-player"), "draftrace/plotly.js");
let cue = {};
let feed = null;
let held = null; // the events of a race that is to be shown only once it has ended
let shown = false; // whether the player has the cue's race yet, or still an earlier one
let displaced = false; // whether a live race gave way before its end was shown
let stopping = false;
let notice = "";

function bringIntoView() {
  const { top } = player.root.getBoundingClientRect();
  const { bottom } = player.find(player.race ? ".dr-panes" : "[data-chart=finale]").getBoundingClientRect();
  if (top >= 0 && bottom <= innerHeight) return;
  // As near the top of the page as the race allows, which keeps Stop in reach.
  scrollTo(0, scrollY + Math.min(top, bottom + 4 - innerHeight));
}

/** The page shows Stop for as long as a race is waited for or is playing live. */
const markRacing = (racing) => document.body.classList.toggle("dr-racing", Boolean(racing));

function show(event) {
  const starts = event.type === "start" || event.type === "chart";
  player.accept(event);
  if (!starts) return;
  shown = true;
  showRunning();
  trigger("started");
  player.mayScroll = !cue.unasked;
  if (player.mayScroll) bringIntoView();
  if (displaced) trigger("settled");
  displaced = false;
}

function take(event) {
  if (event.type === "waiting") {
    // The last race gives way to the place in the queue. A recording, which is marked as one, fills the wait.
    if (!player.race?.start.recording) player.clear();
    cue = { ...cue, restored: false }; // and this one will play from its start, even after a reload
  }
  player.root.classList.toggle("dr-queued", event.type === "waiting");
  if (event.type === "error" || event.type === "cancelled") {
    if (shown) player.abandon();
    player.say(event.message, event.type === "error");
    markRacing(false);
    trigger("settled");
  } else if (event.type === "resumed") {
    player.say("");
  } else if (event.message) {
    if (event.type === "notice") notice = event.message;
    player.say(event.message, event.type === "notice" || event.type === "retrying");
  } else if (held) {
    held.push(event);
    if (cue.live) player.say(`Measuring first: ${held.length} steps so far. The race then plays at the speed chosen here.`);
  } else {
    show(event);
  }
}

function takeAll(events) {
  events.forEach(take);
  const hasEnd = events.some(({ type }) => type === "end");
  if (held && hasEnd) {
    held.forEach(show);
    held = null;
    player.replay();
    if (stopping) player.seek(Infinity);
  }
  if (shown && (cue.restored || (hasEnd && notice && cue.live))) player.seek(Infinity);
  if (hasEnd && notice) player.say(notice, true);
}

function follow() {
  if (props.value?.id === cue.id) return;
  if (props.value?.unasked && cue.job) {
    props.value = cue; // the page's buttons act on this
    return;
  }
  cue = props.value || {};
  markRacing(cue.live);
  feed?.close();
  player.root.classList.remove("dr-queued");
  displaced ||= Boolean(feed && !feed.ended) || player.playing;
  held = cue.replay || (cue.restored && !cue.live) ? [] : null;
  [feed, shown, stopping, notice] = [null, false, false, ""];
  if (player.live) player.abandon();
  if (!cue.job) {
    player.clear();
    trigger("settled");
    return;
  }
  feed = new Feed(cue.job, takeAll);
}

function showRunning() {
  setText(player.find(".dr-running"), props.running?.job === cue.job ? (props.running?.text ?? "") : "");
}

/** Called as Stop is pressed. Returns the time on the lanes' clocks that the viewer has seen, if that matters. */
window.draftraceHalt = () => {
  stopping = true;
  if (!shown || !player.playing) return null;
  player.pause(true);
  return player.clock;
};

player.root.addEventListener("ended", () => {
  if (shown) markRacing(false);
  trigger("settled");
});
player.find(".dr-replay").addEventListener("click", async () => {
  const refusal = shown && (await feed.replayed());
  if (refusal) player.say(refusal, true);
});
addEventListener("dr-outdated", () => trigger("outdated"));
addEventListener("beforeinput", () => (player.mayScroll = false)); // someone is typing
watch("value", follow);
watch("running", showRunning);
watch("stopped", () => {
  if (stopping && shown && feed.ended) player.seek(player.clock); // it plays on if there is no other ending
  feed?.read();
});
watch("problem", () => {
  player.say(props.problem.message, true);
  player.find(".dr-status").scrollIntoView({ block: "nearest" });
});

// The page's load event may have answered before this component was mounted.
function startBooth() {
  const isBusy = () => (player.playing && !player.paused) || Boolean(feed?.source);
  if (props.booth) keepBooth(props.booth, isBusy, (visited) => trigger(visited ? "left" : "idle"));
}
watch("booth", startBooth);
startBooth();
follow();

// The watch page: the presenter's races, live.
import { followSystemTheme, setText } from "./dom.js";
import { Player } from "./player.js";

const WAITING = "Waiting for the presenter to start a race.";

followSystemTheme();
const player = new Player(document.querySelector(".dr-player"), `watch/plotly.js${location.search}`);
const source = new EventSource(`watch/events${location.search}`);
player.say(WAITING);
source.onopen = () => player.say(WAITING);
source.onerror = () => player.say("The connection was lost. Trying again…", true);
source.onmessage = ({ data }) => {
  for (const event of JSON.parse(data)) {
    player.accept(event);
    if (event.type === "start") setText(document.getElementById("dr-prompt"), event.prompt);
    if (event.type === "error") {
      player.abandon();
      player.say(WAITING);
    }
  }
};

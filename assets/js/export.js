// The exported file: recorded races, with no server.
import { followSystemTheme, make, setText } from "./dom.js";
import { Player } from "./player.js";

followSystemTheme();
const { races } = JSON.parse(document.getElementById("dr-data").textContent);
const player = new Player(document.querySelector(".dr-player"));
const choice = document.getElementById("dr-races");

function playChosen() {
  const { events, label } = races[choice.selectedIndex];
  setText(document.getElementById("dr-prompt"), events[0].prompt);
  player.load(events, label);
}

choice.append(...races.map(({ events }) => make("option", "", events[0].prompt.slice(0, 60))));
choice.hidden = races.length < 2;
choice.addEventListener("change", playChosen);
playChosen();

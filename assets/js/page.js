// The served page. Gradio's controls call `window.draftrace`; see demo/web/page.py.
import { fillTable, saveFile } from "./dom.js";
import { Header } from "./header.js";
import { runLab, stopLab } from "./lab.js";
import { linkTo } from "./links.js";
import { Player } from "./player.js";
import { Races } from "./races.js";
import { ask, checkSize, PLOTLY_URL } from "./server.js";

const HISTORY_HEADER = ["Prompt", "Settings", "Alpha", "Speed-up", "Text"];

function mountPage(root) {
  const player = new Player(root, PLOTLY_URL);
  const races = new Races(player);
  const complain = (error) => player.say(error.message, true);
  const header = new Header(complain);
  const history = [];
  let mark = null;

  async function play(response, unasked = false) {
    const { events, label } = await response.json();
    if (unasked && player.race) return;
    if (races.current?.race) races.leave();
    player.load(events, label);
  }

  const actions = {
    download: () => saveFile("race.json", new Blob([player.record()], { type: "application/json" })),
    export: async () => saveFile("race.html", await (await ask("export", player.record())).blob()),
    open: () => player.find(".dr-file").click(),
    sample: async () => play(await ask("recording")),
    link: async () => {
      const { prompt, settings } = player.race.end.record;
      const address = Object.assign(player.find(".dr-address"), { value: linkTo(prompt, settings), hidden: false });
      address.select();
      // Browsers offer the clipboard only to secure pages, so the link is shown as well.
      await navigator.clipboard?.writeText(address.value).catch(() => {});
    },
  };
  for (const [name, action] of Object.entries(actions)) {
    player.find(`.dr-${name}`).addEventListener("click", () => Promise.resolve().then(action).catch(complain));
  }
  player.find(".dr-file").addEventListener("change", async ({ target }) => {
    try {
      checkSize(target.files[0], header.status.upload_bytes);
      await play(await ask("open", target.files[0]));
    } catch (error) {
      complain(error);
    }
    target.value = "";
    player.find(".dr-bar").scrollIntoView({ block: "nearest" });
  });

  function offerFiles() {
    for (const name of ["download", "export", "link"]) player.find(`.dr-${name}`).disabled = !player.race.end;
  }
  root.addEventListener("rewound", offerFiles);
  root.addEventListener("ended", ({ detail: end }) => {
    offerFiles();
    mark = end.mark ?? mark;
    if (!player.race.ours || player.race.listed) return;
    player.race.listed = true;
    history.unshift(end.history);
    fillTable(player.find(".dr-history table"), [HISTORY_HEADER, ...history]);
    player.find(".dr-history").hidden = false;
  });

  window.draftrace = {
    run(names, values) {
      const { prompt, measure_first: measureFirst, ...settings } = Object.fromEntries(
        names.map((name, place) => [name, values[place]]),
      );
      races.run(prompt ?? "", settings, measureFirst).catch(complain);
      return prompt;
    },
    stop: () => void races.stop().catch(complain),
    runLab: (...values) => void runLab(...values, header.status.upload_bytes),
    stopLab: () => void stopLab().catch(complain),
    lastMark: () => JSON.stringify(mark),
    lastCosts(values) {
      if (!mark) return values;
      const near = (value, low, high) => Number(Math.max(low, Math.min(high, value)).toFixed(2));
      const k = near(Math.round(mark.k), 1, 16);
      return [near(mark.alpha, 0, 1), near(mark.draft_cost, 0, 1), k, near(mark.verify_cost, 0.5, 4)];
    },
  };

  header.poll().then(async (status) => {
    if (status?.state === "loading" || status?.own_recording) await play(await ask("recording"), true);
  }).catch(complain);
}

// Gradio mounts its components in no fixed order.
(function mountWhenReady() {
  const root = document.querySelector(".dr-player");
  if (root && document.querySelector(".dr-header")) mountPage(root);
  else setTimeout(mountWhenReady, 20);
})();

// The Lab tab: runs an experiment, and shows its result.
import { draw } from "./charts.js";
import { fillTable, saveFile, setText } from "./dom.js";
import { ask, checkSize, eventsOf, PLOTLY_URL, randomName } from "./server.js";

const labVisit = randomName();

function showResult(find, { conclusion, table, notes, chart, csv, name }) {
  find(".dr-lab-result").hidden = false;
  setText(find(".dr-conclusion"), conclusion);
  setText(find(".dr-notes"), notes.join(" "));
  fillTable(find("table"), table);
  draw(find(".dr-lab-chart"), chart, PLOTLY_URL);
  find("button").onclick = () => saveFile(`${name}.csv`, new Blob([csv], { type: "text/csv" }));
}

export async function runLab(name, limit, tokens, uploadLimit) {
  const find = (selector) => document.querySelector(`.dr-lab ${selector}`);
  const say = (message, isError = false) => {
    setText(find(".dr-status"), message);
    find(".dr-status").classList.toggle("dr-error", isError);
  };
  try {
    const [file] = find("input").files;
    if (file) checkSize(file, uploadLimit);
    const query = new URLSearchParams({ visit: labVisit, name, limit, tokens, ...(file && { file: file.name }) });
    for await (const event of eventsOf(await ask(`lab?${query}`, file ?? ""))) {
      find("progress").value = event.fraction ?? 0;
      say(event.message, event.type === "error");
      if (event.type === "result") showResult(find, event);
    }
  } catch (error) {
    say(error.message, true);
  }
}

export function stopLab() {
  return ask("stop", JSON.stringify({ visit: labVisit }));
}

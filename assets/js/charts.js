// Fills the Plotly figures that the server designed.

// Drawing takes CPU from the lanes when the browser shares their machine, so it is done sparingly.
const REDRAW_MS = 1500;
const LIVE_ROUNDS = 40;
const RELOAD_MS = 3000;

let plotlyLoading;

function loadPlotly(url) {
  plotlyLoading ??= new Promise((resolve) => {
    if (window.Plotly) return resolve(window.Plotly);
    (function load() {
      const script = Object.assign(document.createElement("script"), { src: url });
      script.onload = () => resolve(window.Plotly);
      script.onerror = () => setTimeout(load, RELOAD_MS);
      document.head.append(script);
    })();
  });
  return plotlyLoading;
}

async function draw(node, figure, plotlyUrl) {
  node.wanted = figure;
  const plotly = await loadPlotly(plotlyUrl);
  if (!node.offsetWidth || node.wanted !== figure) return; // newer ones pile up while Plotly loads
  const style = getComputedStyle(node);
  const size = parseFloat(style.fontSize);
  // Plotly knows no CSS variables. A drafter that has no colour of its own gets --dr-other.
  const colour = (_, name) => style.getPropertyValue(name) || style.getPropertyValue("--dr-other");
  const { data, layout } = JSON.parse(JSON.stringify(figure).replace(/var\((--dr-\w+)\)/g, colour));
  Object.assign(layout, { width: node.offsetWidth, height: node.offsetHeight });
  for (const side of ["l", "t", "b"]) layout.margin[side] *= Math.max(1, size / layout.font.size);
  if (data.filter(({ showlegend }) => showlegend).length > 3 && node.offsetWidth < 40 * size) layout.margin.t *= 2; // its legend wraps
  layout.font.size = size;
  await plotly.react(node, data, layout, { displayModeBar: false });
}

function tokensAgainstTime(events) {
  const line = { x: [0], y: [0] };
  for (const { step } of events) {
    line.x.push(step.clock);
    line.y.push(line.y.at(-1) + (step.tokens?.length ?? 0));
  }
  return line;
}

function timeForEachToken(events) {
  const rounds = events.map(({ step }) => step).filter(({ kind }) => kind === "round");
  return { x: rounds.map((_, place) => place + 2), y: rounds.map((step) => 1000 * step.target_seconds) };
}

/** A bar for each round: the guesses that were kept from this source, or all that were rejected. */
function guessesByRound(events, whole, source) {
  const rounds = events.map(({ step }) => step).filter(({ kind }) => kind === "round");
  const first = whole ? 0 : Math.max(0, rounds.length - LIVE_ROUNDS);
  const count = ({ guesses = [], kept = 0 }) =>
    guesses.filter((guess, place) => (place < kept ? guess.source : "rejected") === source).length;
  const y = rounds.slice(first).map(count);
  return { x: y.map((_, place) => first + place + 1), y, showlegend: y.some(Boolean) };
}

export class Charts {
  constructor(root, plotlyUrl) {
    this.templates = JSON.parse(root.dataset.charts);
    this.plotlyUrl = plotlyUrl;
    this.nodes = Object.fromEntries([...root.querySelectorAll("[data-chart]")].map((n) => [n.dataset.chart, n]));
    this.figures = {};
    // This also draws a chart when its section is first unfolded.
    const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => this.draw(target.dataset.chart)));
    Object.values(this.nodes).forEach((node) => resized.observe(node));
    const redraw = () => Object.keys(this.nodes).forEach((name) => this.draw(name));
    new MutationObserver(redraw).observe(document.body, { attributeFilter: ["class"] }); // a change of theme
    this.reset();
  }

  get due() {
    return performance.now() - this.drawnAt > REDRAW_MS;
  }

  /** `guesser` is the place of the lane whose rounds are charted. */
  reset(names = ["Plain decoding", "Speculative decoding"], guesser = 1) {
    Object.assign(this, { names, guesser });
    this.update([[], []], true);
  }

  update(lanes, whole) {
    this.drawnAt = performance.now();
    const byLane = (line) => lanes.map((events, place) => ({ name: this.names[place], ...line(events) }));
    this.fill("progress", byLane(tokensAgainstTime));
    this.fill("passes", byLane(timeForEachToken));
    this.fill("rounds", this.templates.rounds.data.map(({ meta }) => guessesByRound(lanes[this.guesser] ?? [], whole, meta)));
  }

  show(figures) {
    Object.assign(this.figures, figures);
    Object.keys(figures).forEach((name) => this.draw(name));
  }

  fill(name, series) {
    const { data, layout } = this.templates[name];
    const empty = series.every(({ y }) => !y.some(Boolean));
    const axes = { xaxis: { ...layout.xaxis, range: [0, 10] }, yaxis: { ...layout.yaxis, range: [0, 10] } };
    this.figures[name] = {
      data: data.map((trace, place) => ({ ...trace, ...series[place] })),
      layout: empty ? { ...layout, ...axes } : layout,
    };
    this.draw(name);
  }

  draw(name) {
    if (this.figures[name]) draw(this.nodes[name], this.figures[name], this.plotlyUrl);
  }
}

// Draws one round as the tree that it was. A chain is the same picture with one branch.
//
//   …the cat ─┬─ sat 81% ─┬─ on 55%        Depth runs to the right. Siblings hang
//             │           └─ down           below each other, the likeliest first.
//             └─ is 9%
import { make, visible, withData } from "./dom.js";

export const [PROPOSE, VERIFY, KEEP, ROLL_BACK] = [0, 1, 2, 3];
const LONGEST_LABEL = 14;
const DEEPEST_UNFOLDED = 10;
const SMALLEST_TYPE = 12; // pixels: a tree that would need less scrolls

function label(text) {
  const letters = [...(visible(text).replace(/^ +$/, (spaces) => "␣".repeat(spaces.length)).trim() || "∎")];
  return letters.length > LONGEST_LABEL ? `${letters.slice(0, LONGEST_LABEL - 1).join("")}…` : letters.join("");
}

function percent(chance) {
  return chance < 0.005 ? "<1%" : `${Math.round(100 * chance)}%`;
}

/** The root, the guesses, and then the target's own token, which follows the last guess that was kept. */
function nodesOf({ step: { guesses = [], tokens = [], kept = 0 }, guesses: whyGuess, tokens: whyToken }) {
  const guessed = guesses.map((guess, place) => ({
    ...guess,
    parent: guess.parent ?? place - 1,
    chance: guess.chance ?? guess.draft?.probability,
    fate: place < kept ? "kept" : "dropped",
    origin: place < kept ? guess.source : "rejected",
    why: whyGuess[place],
  }));
  const own = tokens.slice(kept).map((token) => ({ ...token, parent: kept - 1, fate: "own", why: whyToken[kept] }));
  const nodes = [{}, ...guessed, ...own].map((node) => ({ ...node, children: [] }));
  for (const node of nodes.slice(1)) nodes[node.parent + 1].children.push(node);
  for (const { children } of nodes) children.sort((one, other) => (other.chance ?? 0) - (one.chance ?? 0));
  return nodes;
}

function depthOf(node) {
  return 1 + Math.max(-1, ...node.children.map(depthOf));
}

/** One node stands for the middle of each run of guesses that has no fork and one fate. */
function fold(first) {
  const run = [first];
  const goesOn = ({ children }) => children.length === 1 && children[0].origin === first.origin;
  while (goesOn(run.at(-1))) run.push(run.at(-1).children[0]);
  const middle = run.slice(1, -1);
  if (middle.length > 1) {
    const [text, folded] = [middle.map((node) => node.text).join(""), middle.length];
    const why = `${folded} guesses in a row, all ${first.fate === "kept" ? "kept" : "discarded without being verified"}.`;
    first.children = [{ text, folded, why, fate: first.fate, origin: first.origin, children: [run.at(-1)] }];
  }
  run.at(-1).children.forEach(fold);
}

/** Gives each node a depth and a row. A line of first children is straight, in the highest row that is free. */
function arrange(first, depth = 0, highest = 0, freeRow = []) {
  const line = [first];
  while (line.at(-1).children.length) line.push(line.at(-1).children[0]);
  const row = Math.max(highest, ...line.map((_, step) => freeRow[depth + step] ?? 0));
  line.forEach((node, step) => {
    freeRow[depth + step] = row + 1;
    Object.assign(node, { depth: depth + step, row });
  });
  // The deepest forks go first, so that no branch crosses another.
  for (const node of line.reverse()) {
    for (const child of node.children.slice(1)) arrange(child, node.depth + 1, row + 1, freeRow);
  }
}

/** How much a round has to show: a second choice that was kept, a fork, a long path. */
export function interest({ event }) {
  const forks = nodesOf(event).map(({ children }) => children.filter(({ fate }) => fate !== "own"));
  const ranks = forks.filter((fork) => fork.length > 1).map((fork) => fork.findIndex(({ fate }) => fate === "kept"));
  return 16 * ranks.some((rank) => rank > 0) + 8 * ranks.some((rank) => rank >= 0) + (event.step.kept ?? 0);
}

function cell(className, depth, firstRow, lastRow, ...children) {
  const node = make("div", className, ...children);
  node.style.gridArea = `${firstRow + 1} / ${depth + 1} / ${lastRow + 2}`;
  return node;
}

export class Tree {
  constructor(box, inspector) {
    this.box = box;
    this.inspector = inspector;
    new ResizeObserver(() => this.fit()).observe(box);
  }

  clear() {
    this.box.replaceChildren();
  }

  /** `round` has a step's event, its number, and the text before it. */
  draw({ event, number, before }, stage) {
    const [root] = nodesOf(event);
    if (depthOf(root) > DEEPEST_UNFOLDED) fold(root);
    arrange(root);
    const parts = [cell("dr-node dr-root", 0, 0, 0, make("span", "dr-before", `…${visible(before).slice(-10)}`))];
    const add = (node, parent) => {
      const { fate, origin: brick, chance, folded, children, depth, row } = node;
      const note = fate === "own" ? "target's" : folded ? `${folded} guesses` : chance === undefined ? "" : percent(chance);
      const chip = make("span", "dr-chip", label(node.text), make("small", "", note));
      this.inspector.describe(chip, { ...node, round: number });
      // A line runs on from a chip to its children. One that leads only to the target's token shows with that.
      const leads = !children.length ? "" : children.every((child) => child.fate === "own") ? "own" : "guess";
      parts.push(
        withData(cell("dr-edge", depth, parent.row, row), { fate, brick }),
        withData(cell("dr-node", depth, row, row, chip), { fate, brick, leads }),
      );
      children.forEach((child) => add(child, node));
    };
    root.children.forEach((child) => add(child, root));
    const grid = make("div", "dr-branches", ...parts);
    grid.dataset.stage = ["propose", "verify", "keep", "roll-back"][stage];
    this.box.replaceChildren(grid);
    this.fit();
  }

  fit() {
    const grid = this.box.firstChild;
    if (!grid || !this.box.clientWidth) return;
    const { clientWidth: width, clientHeight: height } = this.box;
    const scale = (narrow) => {
      grid.classList.toggle("dr-narrow", narrow); // each chance below its guess, which suits a long chain
      return Math.min(1, (width - 8) / grid.offsetWidth, (height - 4) / grid.offsetHeight);
    };
    grid.style.fontSize = "";
    const wide = scale(false);
    const best = wide < 1 ? scale(scale(true) > wide) : wide;
    grid.style.fontSize = `max(${SMALLEST_TYPE}px, ${0.98 * best}em)`;
    const own = grid.querySelector(".dr-node[data-fate=own]"); // where the round was decided
    if (own) this.box.scrollLeft = own.offsetLeft + own.offsetWidth - width;
  }
}

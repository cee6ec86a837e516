// A link carries a prompt and its settings in its query.

export function linkTo(prompt, settings) {
  const url = new URL(location.pathname, location.origin);
  url.search = new URLSearchParams({ prompt, ...settings });
  return url.href;
}

const CHOICES = { drafter: /^(auto|model|lookup)$/, rule: /^(coupled|rejection)$/, k: /^(auto|[1-9]|1[0-6])$/ };

/** The controls' values, with those that the link gives. What a control can't hold is left out. */
export function valuesFromLink(names, values) {
  const query = new URLSearchParams(location.search);
  return names.map((name, place) => {
    const [given, current] = [query.get(name), values[place]];
    if (given === null || CHOICES[name]?.test(given) === false) return current;
    if (typeof current === "boolean") return given === "true";
    if (typeof current === "number") return Number.isFinite(parseFloat(given)) ? parseFloat(given) : current;
    return given;
  });
}

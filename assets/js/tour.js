// What the tour's controls need the browser for. See demo/ui/tour.py.

const CUE_KEY = "draftrace-tour-cue";
// Read at once, before the page's first cue can replace it. A link opens its own conversation instead.
const beforeReload = /[?#&]prompt=/.test(location.href) ? null : JSON.parse(sessionStorage.getItem(CUE_KEY));

window.draftraceTour = {
  /** The player's cue before this tab was reloaded. If the tour gave it, it names the step. */
  resume: () => beforeReload,
  /** Whatever else takes the player ends the tour. Returns updates for Take the tour and for the tour's controls. */
  follow(cue) {
    if (!cue || cue.unasked) return [{ __type__: "update" }, { __type__: "update" }];
    sessionStorage.setItem(CUE_KEY, JSON.stringify(cue));
    return [!cue.tour, Boolean(cue.tour)].map((visible) => ({ __type__: "update", visible }));
  },
  /** A live race is stopped as any other is. A recording has nothing to stop, so it jumps to its end. */
  stop() {
    if (document.body.classList.contains("dr-racing")) document.getElementById("dr-stop").click();
    else document.querySelector(".dr-player").dispatchEvent(new Event("skip"));
  },
};

// The second click of a double click would skip a step, or land on the button that has taken the first one's place.
addEventListener(
  "click",
  (event) => event.detail > 1 && event.target.closest?.("#dr-tour button, #dr-take-tour") && event.stopPropagation(),
  true,
);

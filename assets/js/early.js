// Loaded in the page's head, because Gradio's load event may come before the player is mounted.
import { valuesFromLink } from "./links.js";

window.draftraceLink = valuesFromLink;

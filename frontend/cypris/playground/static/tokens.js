// The model's output, tinted by probability, and the card of alternatives.

import { byId, element } from "./dom.js";

const MOST_ON_CARD = 4; // The tokens of one character.
const GAP = 8;

const card = byId("alternatives");
const scoresOf = new WeakMap();
let shown = null;

/**
 * What is shown is the reply's text, which lags its tokens while a character or a possible stop string is
 * incomplete. Tokens that brought no text join the next that does, so that no character is cut.
 */
export class Output {
  text = "";
  #waiting = [];

  constructor(className = "output") {
    this.node = element("span", { className });
  }

  add(text, scores) {
    this.#waiting.push(...scores);
    if (!text) return;
    this.text += text;
    this.node.append(this.#waiting.length ? this.#token(text, this.#waiting.splice(0)) : text);
  }

  #token(text, scores) {
    // A reply is one tab stop; the arrow keys move within it.
    const token = element("span", { className: "token", tabIndex: this.node.firstChild ? -1 : 0 }, text);
    token.style.setProperty("--p", Math.exp(scores.reduce((sum, score) => sum + score.logprob, 0)).toFixed(3));
    scoresOf.set(token, scores);
    return token;
  }
}

function row({ token, logprob }, chosen) {
  const p = Math.exp(logprob);
  const spelling = token.replace(/^bytes:/, "").replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");
  const share = p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(1)}%`;
  const made = element("li", { className: chosen ? "chosen" : "" }, element("code", {}, spelling), share);
  made.style.setProperty("--p", p.toFixed(3));
  return made;
}

function list(score) {
  const entries = score.top.some(({ token }) => token === score.token) ? score.top : [...score.top, score];
  return element("ol", {}, ...entries.map((entry) => row(entry, entry.token === score.token)));
}

function place() {
  if (!shown) return;
  const [anchor, own] = [shown.getClientRects()[0], card.getBoundingClientRect()];
  if (!anchor) return show(null);
  const fitsBelow = anchor.bottom + own.height + 2 * GAP < innerHeight;
  card.style.top = `${Math.max(GAP, fitsBelow ? anchor.bottom + GAP : anchor.top - GAP - own.height)}px`;
  card.style.left = `${Math.max(GAP, Math.min(anchor.left - GAP, innerWidth - own.width - GAP))}px`;
}

function show(target) {
  shown?.removeAttribute("aria-describedby");
  shown = scoresOf.has(target) ? target : null;
  card.hidden = !shown;
  if (!shown) return;
  shown.setAttribute("aria-describedby", card.id);
  card.replaceChildren(...scoresOf.get(shown).slice(-MOST_ON_CARD).map(list));
  place();
}

function step({ key, target }) {
  const { previousSibling, nextSibling, parentNode } = target;
  return { ArrowLeft: previousSibling, ArrowRight: nextSibling, Home: parentNode.firstChild, End: parentNode.lastChild }[key];
}

addEventListener("pointerover", ({ target }) => show(scoresOf.has(target) ? target : document.activeElement));
addEventListener("focusin", ({ target }) => show(target));
addEventListener("focusout", () => show(null));
addEventListener("scroll", place, true);
addEventListener("resize", place);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") show(null);
  const next = scoresOf.has(event.target) && step(event);
  if (scoresOf.has(next)) {
    event.preventDefault();
    next.focus();
  }
});

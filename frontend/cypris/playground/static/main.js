import { describeModel, generate, useKey } from "./api.js";
import { byId, element } from "./dom.js";
import { showDefaults, touchedFields } from "./samplers.js";
import { Output } from "./tokens.js";

const ALTERNATIVES = 5;
const RECONNECT_MS = 3000;
const ONLY_POOLS = "This model writes no text. It gives embeddings or scores: see /v1/embeddings and /v1/rerank.";

const [input, scroller] = [byId("input"), byId("scroller")];

// Each mode keeps its turns: {prompt, thinking, output, node}.
const MODES = {
  chat: {
    turns: [],
    path: "v1/chat/completions",
    placeholder: "Message the model",
    fields: (prompt) => ({ messages: [...conversation(), { role: "user", content: prompt }] }),
    logprobs: (top) => ({ logprobs: true, top_logprobs: top }),
  },
  completion: {
    turns: [],
    path: "v1/completions",
    placeholder: "Once upon a time",
    preset: { max_tokens: 256 }, // The route's own default is 16.
    fields: (prompt) => ({ prompt }),
    logprobs: (top) => ({ logprobs: top }),
  },
};

let model = null;
let running = null; // The AbortController of the reply that is arriving.

const modeName = () => document.querySelector("[name=mode]:checked").value;
const mode = () => MODES[modeName()];

function conversation() {
  const system = byId("system").value;
  const turns = MODES.chat.turns.flatMap(({ prompt, output }) => [
    { role: "user", content: prompt },
    { role: "assistant", content: output.text },
  ]);
  return system.trim() ? [{ role: "system", content: system }, ...turns] : turns;
}

function refresh() {
  for (const name in MODES) byId(name).hidden = name !== modeName();
  for (const radio of document.getElementsByName("mode")) radio.disabled = Boolean(running);
  for (const id of ["retry", "clear"]) byId(id).disabled = Boolean(running) || !mode().turns.length;
  byId("system-group").hidden = modeName() !== "chat";
  byId("send").disabled = !model;
  byId("send").hidden = Boolean(running);
  byId("abort").hidden = !running;
  byId(modeName()).ariaBusy = Boolean(running);
  input.placeholder = mode().placeholder;
  showDefaults({ ...model?.defaults[modeName()], ...mode().preset });
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error?.status === 401) {
    byId("key-form").hidden = false;
    byId("key").select();
  }
}

function showStats(...figures) {
  const figure = ([value, unit]) => element("span", {}, element("b", {}, value), ` ${unit}`);
  byId("stats").replaceChildren(...figures.map(figure));
}

/** Returns a function to call with each token count. The rate leaves out the wait for the first token. */
function startClock() {
  const sent = performance.now();
  let first;
  showStats();
  return (count) => {
    const now = performance.now();
    first ??= { at: now, count };
    const rate = count > first.count && now > first.at ? (1000 * (count - first.count)) / (now - first.at) : null;
    showStats([rate?.toFixed(1) ?? "–", "tokens/s"], [`${Math.round(first.at - sent)} ms`, "to first token"], [count, "tokens"]);
  };
}

/** Keeps the end in view while a reply arrives, unless the reader has scrolled up. */
function follow(signal, lastTop = scroller.scrollTop) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2;
  if (atEnd || scroller.scrollTop >= lastTop) {
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }
  if (!signal.aborted) requestAnimationFrame(() => follow(signal, lastTop));
}

function addTurn(prompt) {
  const [thinking, output] = [new Output("thinking"), new Output()];
  const question = element("span", { className: "prompt" }, prompt);
  const node = element("article", { dir: "auto" }, question, thinking.node, output.node);
  mode().turns.push({ prompt, thinking, output, node });
  byId(modeName()).append(node);
  return mode().turns.at(-1);
}

function removeTurn() {
  const turn = mode().turns.pop();
  turn.node.remove();
  return turn;
}

async function run(prompt) {
  const { path, preset, fields, logprobs } = mode();
  const scored = byId("probabilities").checked && logprobs(Math.min(ALTERNATIVES, model.max_logprobs));
  const adapter = byId("model-choice").selectedIndex > 0 && { model: byId("model-choice").value };
  const request = { ...adapter, ...preset, ...fields(prompt), ...scored };
  const [turn, tick] = [addTurn(prompt), startClock()];
  const { signal } = (running = new AbortController());
  showError(null);
  refresh();
  follow(signal);
  try {
    const chunks = generate(path, { ...request, ...touchedFields() }, signal);
    for await (const { text, thought, scores, finish, count } of chunks) {
      if (thought) turn.thinking.add(thought, scores);
      turn.output.add(text, thought ? [] : scores);
      tick(count);
      if (finish === "length") turn.node.dataset.ending = "Reached the token limit";
    }
  } catch (error) {
    turn.node.dataset.ending = signal.aborted ? "Stopped" : "Cut short";
    if (!signal.aborted) showError(error);
    if (!turn.output.text && !turn.thinking.text) {
      removeTurn();
      input.value ||= prompt;
    }
  }
  running.abort();
  running = null;
  if (document.activeElement === byId("abort")) input.focus();
  refresh();
}

/** Without a name, to the base model. */
async function connect(name) {
  try {
    model = await describeModel(name);
  } catch (error) {
    if (name && error.status === 404) await connect();
    else if (error.status !== 401) setTimeout(connect, RECONNECT_MS, name);
    return showError(error);
  }
  const options = model.choices.map((value) => element("option", { value, selected: value === model.name }, value));
  byId("model-choice").replaceChildren(...options);
  byId("model-choice").hidden = options.length === 1;
  byId("model-name").hidden = options.length > 1;
  byId("model-name").textContent = model.name;
  byId("model-context").textContent = `${model.context.toLocaleString("en")} tokens of context`;
  byId("key-form").hidden = true;
  if (!model.can_chat) document.querySelector("[value=completion]").checked = true;
  showError(model.can_generate ? null : new Error(ONLY_POOLS));
  refresh();
  input.focus();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const prompt = input.value;
  if (running || !model || !prompt.trim()) return;
  input.value = "";
  input.focus();
  run(prompt);
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("abort").addEventListener("click", () => running?.abort());
byId("retry").addEventListener("click", () => {
  input.focus();
  run(removeTurn().prompt);
});
byId("clear").addEventListener("click", () => {
  while (mode().turns.length) removeTurn();
  showStats();
  showError(null);
  refresh();
  input.focus();
});
byId("model-choice").addEventListener("change", ({ target }) => connect(target.value));
byId("modes").addEventListener("change", refresh);
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  connect();
});
byId("show-settings").addEventListener("click", ({ target }) => {
  target.ariaExpanded = document.body.classList.toggle("settings-open");
});

refresh();
connect();

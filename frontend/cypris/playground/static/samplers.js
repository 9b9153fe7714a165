// The sampler controls. An empty control shows the default that applies, and sends nothing.

import { byId, element } from "./dom.js";

const controls = [];

function labelled(field, label, input, ...rest) {
  input.id = field;
  return element("div", { className: "control" }, element("label", { htmlFor: field }, label), input, ...rest);
}

/** Without a range there is no slider. The box takes any number: the server says what is out of bounds. */
function number(field, label, fallback, [min, max, step] = []) {
  const box = element("input", { type: "number", step: "any", autocomplete: "off" });
  const slider = element("input", { type: "range", min, max, step, ariaLabel: `${label} slider` });
  slider.addEventListener("input", () => (box.value = slider.value));
  controls.push({
    read() {
      if (box.validity.badInput) throw new Error(`${label} is not a number.`);
      return box.value && { [field]: box.valueAsNumber };
    },
    show(defaults) {
      box.placeholder = defaults[field] ?? fallback;
      slider.value = box.value || Number(box.placeholder) || 0;
      slider.style.setProperty("--filled", `${(100 * (slider.value - min)) / (max - min)}%`);
    },
  });
  return labelled(field, label, box, ...(step ? [slider] : []));
}

function text(field, label, placeholder, parse) {
  const box = element("textarea", { rows: 2, placeholder, spellcheck: false, autocomplete: "off" });
  const read = () => {
    try {
      return box.value.trim() && { [field]: parse(box.value) };
    } catch (error) {
      throw new Error(`${label}: ${error.message}`);
    }
  };
  controls.push({ read });
  return labelled(field, label, box);
}

function flag(field, label, fields = { [field]: true }) {
  const box = element("input", { id: field, type: "checkbox", autocomplete: "off" });
  controls.push({ read: () => box.checked && fields });
  return element("label", { className: "switch" }, box, label);
}

const lines = (value) => value.split("\n").filter(Boolean).map((line) => line.replaceAll("\\n", "\n"));
const group = (title, ...members) => element("fieldset", {}, element("legend", {}, title), ...members);
const SHARE = [0, 1, 0.01];
const LIST = "One to a line; \\n is a line break";

byId("common").append(
  number("temperature", "Temperature", 1, [0, 3, 0.05]),
  number("top_p", "Top-p", 1, SHARE),
  number("top_k", "Top-k", "off", [0, 200, 1]),
  number("min_p", "Min-p", 0, SHARE),
  number("repetition_penalty", "Repetition penalty", 1, [1, 2, 0.01]),
  number("max_tokens", "Max tokens", "all"),
  number("seed", "Seed", "random"),
);

byId("more").append(
  group(
    "Cut-offs",
    number("top_a", "Top-a", 0, SHARE),
    number("tfs", "Tail-free", 1, SHARE),
    number("typical_p", "Typical", 1, SHARE),
    number("nsigma", "N-sigma", 0, [0, 5, 0.05]),
    number("eta_cutoff", "Eta cut-off", 0, [0, 0.002, 0.0001]),
    number("epsilon_cutoff", "Epsilon cut-off", 0, [0, 0.002, 0.0001]),
  ),
  group(
    "Repetition",
    number("presence_penalty", "Presence penalty", 0, [-2, 2, 0.05]),
    number("frequency_penalty", "Frequency penalty", 0, [-2, 2, 0.05]),
    number("no_repeat_ngram_size", "No-repeat n-gram", "off", [0, 20, 1]),
  ),
  group(
    "DRY",
    number("dry_multiplier", "DRY multiplier", 0, [0, 5, 0.05]),
    number("dry_base", "DRY base", 1.75, [1, 4, 0.05]),
    number("dry_allowed_length", "DRY allowed length", 2, [1, 20, 1]),
    number("dry_range", "DRY range", "all"),
    text("dry_sequence_breakers", "DRY breakers", LIST, lines),
  ),
  group(
    "XTC",
    number("xtc_probability", "XTC probability", 0, SHARE),
    number("xtc_threshold", "XTC threshold", 0.1, [0, 0.5, 0.01]),
  ),
  group(
    "Shape",
    number("dynatemp_min", "Dynamic temp. min", "off", [0, 3, 0.05]),
    number("dynatemp_max", "Dynamic temp. max", "off", [0, 3, 0.05]),
    number("dynatemp_exponent", "Dynamic exponent", 1, [0.05, 5, 0.05]),
    number("smoothing_factor", "Smoothing factor", 0, [0, 10, 0.05]),
    number("smoothing_curve", "Smoothing curve", 1, [1, 10, 0.05]),
    number("skew", "Skew", 0, [-5, 5, 0.05]),
  ),
  group(
    "Mirostat",
    flag("mirostat_mode", "Mirostat 2", { mirostat_mode: 2, mirostat_tau: 5, mirostat_eta: 0.1 }),
    number("mirostat_tau", "Mirostat tau", 5, [0, 20, 0.1]),
    number("mirostat_eta", "Mirostat eta", 0.1, SHARE),
  ),
  group(
    "Order",
    flag("temperature_last", "Temperature last"),
    text("sampler_priority", "Sampler priority", "dry, penalties, …", (value) => value.match(/\w+/g)),
  ),
  group(
    "Output",
    number("min_tokens", "Min tokens", 0),
    flag("ignore_eos", "Ignore the end token"),
    text("stop", "Stop strings", LIST, lines),
    text("banned_strings", "Banned strings", LIST, lines),
    text("custom_token_bans", "Banned token ids", "[13, 198]", JSON.parse),
    text("allowed_token_ids", "Allowed token ids", "[15, 16, 17]", JSON.parse),
    text("logit_bias", "Logit bias", '{"13": -5}', JSON.parse),
  ),
);

let shownDefaults = {};

export function showDefaults(defaults = shownDefaults) {
  shownDefaults = defaults;
  for (const control of controls) control.show?.(defaults);
}

/** Throws if a control holds what cannot be sent. */
export const touchedFields = () => Object.assign({}, ...controls.map((control) => control.read()));

byId("samplers").addEventListener("input", () => showDefaults());
byId("samplers").addEventListener("reset", () => setTimeout(showDefaults)); // The values clear after the event.
byId("samplers").addEventListener("submit", (event) => event.preventDefault());
showDefaults();

// Calls to the server. URLs are relative, so that the page works under any root path.

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = "";

/** The key is kept only in memory. A header holds bytes, so it goes as UTF-8. */
export function useKey(text) {
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
}

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) throw new ServerError(key ? "The server refused that key." : "This server needs an API key.", status);
  const reply = await response.json().catch(() => null);
  throw new ServerError(reply?.error?.message ?? `The server answered with status ${status}.`, status);
}

export const describeModel = async (name) =>
  (await call(name ? `playground/model?${new URLSearchParams({ name })}` : "playground/model")).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError("The connection broke before the reply was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}

/** Both routes' logprobs as [{token, logprob, top: [{token, logprob}]}], the likeliest alternative first. */
function scores(logprobs) {
  if (logprobs?.content) return logprobs.content.map((entry) => ({ ...entry, top: entry.top_logprobs }));
  return (logprobs?.tokens ?? []).map((token, index) => ({
    token,
    logprob: logprobs.token_logprobs[index],
    top: Object.entries(logprobs.top_logprobs[index])
      .map(([token, logprob]) => ({ token, logprob }))
      .sort((one, other) => other.logprob - one.logprob),
  }));
}

/** Yields {text, thought, scores, finish, count}, where count is the output's tokens so far. */
export async function* generate(path, fields, signal) {
  const shape = { stream: true, stream_options: { continuous_usage_stats: true }, return_tokens_as_token_ids: false };
  const body = JSON.stringify({ ...fields, ...shape });
  for await (const { error, choices, usage } of events(await call(path, { method: "POST", body, signal }))) {
    if (error) throw new ServerError(error.message);
    for (const choice of choices) {
      if (choice.delta?.role) continue;
      const [text, thought] = [choice.text ?? choice.delta.content ?? "", choice.delta?.reasoning_content ?? ""];
      yield { text, thought, scores: scores(choice.logprobs), finish: choice.finish_reason, count: usage.completion_tokens };
    }
  }
}

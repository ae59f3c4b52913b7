// How the console builds its elements and reaches the server.

export const byId = (id) => document.getElementById(id);

// Strings become text nodes. Nothing in the console is ever parsed as HTML.
export function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// Paths are relative, so the console also works under a proxy's prefix.
export async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = byId("key").value.trim();
  // A header holds bytes, and the server compares them with the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const reply = await fetch(path, { headers, ...options });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  const error = new Error(`${reply.status}: ${body?.error?.message ?? reply.statusText}`);
  throw Object.assign(error, { status: reply.status });
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

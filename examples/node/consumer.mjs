// A kvbus consumer on NATS, from schemas/README.md, with no packages:
//
//     node examples/node/consumer.mjs nats://127.0.0.1:4222
//
// Each line of input is {"model", "tokens", "adapter"?, "salt"?, "media"?: [{"id", "offset"}]}, and each line of
// output is a map from worker to cached tokens. The hash secret is KVBUS_SECRET.

import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";

import { CanonicalHash } from "./hash.mjs";
import { decode, encode } from "./msgpack.mjs";
import { Nats } from "./nats.mjs";
import { Worker } from "./worker.mjs";

const canonical = new CanonicalHash(process.env.KVBUS_SECRET ?? "");
const workers = new Map();
const inbox = `_INBOX.${randomUUID()}`;
const nats = new Nats(process.argv[2], receive);
nats.subscribe("kvbus.stream.>");
nats.subscribe(`${inbox}.*`);
nats.publish("kvbus.hello", inbox, Buffer.alloc(0));

function receive(subject, payload) {
  const { version, messages } = payload.length ? decode(payload) : {};
  for (const message of version === 1 ? messages : []) {
    let worker = workers.get(message.worker);
    if (["update", "heartbeat"].includes(message.type) && (!worker || message.epoch > worker.epoch)) {
      const bridge = subject.split(".").at(-1);
      const ask = (fetch) => nats.publish(`kvbus.ask.${bridge}`, inbox, encode({ version, messages: [fetch] }));
      workers.set(message.worker, (worker = new Worker(message.worker, message.epoch, ask)));
    }
    if (message.epoch !== worker?.epoch) continue;
    if (message.type === "goodbye") workers.delete(message.worker);
    else worker.receive(message);
  }
}

setInterval(() => {
  for (const [name, worker] of workers) {
    if (worker.silent) workers.delete(name);
    else worker.fetchIfDue();
  }
}, 100);

function match(prompt) {
  const answer = [];
  const hashers = new Map();
  for (const [name, worker] of workers) {
    const { model, aliases = [], state, fingerprint } = worker.description ?? {};
    if (state !== "live" || fingerprint !== canonical.fingerprint) continue;
    if (prompt.model !== model && !aliases.includes(prompt.model)) continue;
    if (!hashers.has(model)) hashers.set(model, canonical.prefixes({ ...prompt, model }));
    const tokens = worker.match(prompt.tokens.length, hashers.get(model));
    if (tokens) answer.push([name, tokens]);
  }
  return Object.fromEntries(answer);
}

for await (const line of createInterface({ input: process.stdin })) {
  if (line.trim()) console.log(JSON.stringify(match(JSON.parse(line.trim()))));
}
process.stdout.write("", () => process.exit());

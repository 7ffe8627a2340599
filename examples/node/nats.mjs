// Core NATS, with no login and no reconnection. In a program of your own, use a package.

import { connect } from "node:net";

export class Nats {
  #socket;
  #subscriptions = 0;

  constructor(address, receive) {
    const { hostname, port } = new URL(address);
    this.#socket = connect(port || 4222, hostname);
    this.#socket.write('CONNECT {"verbose":false}\r\n');
    this.#socket.on("error", (error) => console.error(`${address}: ${error.message}`));
    this.#socket.on("close", () => process.exit(1));
    let data = Buffer.alloc(0);
    this.#socket.on("data", (chunk) => {
      data = Buffer.concat([data, chunk]);
      for (let end; (end = data.indexOf("\r\n")) >= 0; data = data.subarray(end + 2)) {
        const [verb, subject, ...rest] = data.toString("utf8", 0, end).split(" ");
        if (verb === "PING") this.#socket.write("PONG\r\n");
        if (verb !== "MSG") continue;
        const start = end + 2;
        end = start + Number(rest.at(-1));
        if (data.length < end + 2) return;
        receive(subject, data.subarray(start, end));
      }
    });
  }

  subscribe(subject) {
    this.#socket.write(`SUB ${subject} ${++this.#subscriptions}\r\n`);
  }

  publish(subject, reply, payload) {
    const head = Buffer.from(`PUB ${subject} ${reply} ${payload.length}\r\n`);
    this.#socket.write(Buffer.concat([head, payload, Buffer.from("\r\n")]));
  }
}

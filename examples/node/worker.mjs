// One epoch of one worker: "Following a worker" and "Matching" in schemas/README.md.

export class Worker {
  #entries = new Map(); // hash to mark
  #digest = 0n;
  #sequence = 0;
  #load = null; // while hidden: the snapshot in progress, and the updates after `since`
  #heardAt = performance.now();
  #timeout = 3;
  #ask;

  constructor(name, epoch, ask) {
    Object.assign(this, { name, epoch });
    this.#ask = ask;
  }

  get silent() {
    return performance.now() - this.#heardAt > this.#timeout * 1000;
  }

  receive(message) {
    this.#heardAt = performance.now();
    if (message.type === "update") this.#update(message);
    else if (message.type === "heartbeat") this.#heartbeat(message);
    else if (message.type === "snapshot") this.#page(message);
    this.fetchIfDue();
  }

  fetchIfDue() {
    const load = this.#load;
    if (!load || performance.now() < load.askAt) return;
    load.askAt = performance.now() + Math.min(500 * 2 ** load.tries++, 8000);
    const sequence = load.snapshot ?? load.since;
    this.#ask({ type: "fetch", worker: this.name, epoch: this.epoch, sequence, offset: load.offset });
  }

  // `hash(n)` names the first n of the prompt's `length` tokens.
  match(length, hash) {
    const { block_size: size, lookahead = 0, reserve = 1 } = this.description;
    if (this.#load || !size) return 0;
    const mark = (blocks) => this.#entries.get(hash(blocks * size + lookahead));
    let low = 0;
    for (let high = Math.floor((length - Math.max(reserve, lookahead)) / size); low < high; ) {
      const middle = Math.ceil((low + high) / 2);
      if (mark(middle)) low = middle;
      else high = middle - 1;
    }
    while (low && !(mark(low) <= 4)) low--;
    return low * size;
  }

  get #newest() {
    return this.#load ? this.#load.since + this.#load.kept.length : this.#sequence;
  }

  #update(update) {
    if (update.sequence <= this.#newest) return;
    if (update.sequence > this.#newest + 1) this.#hide(update.sequence - 1);
    if (this.#load) this.#load.kept.push(update);
    else this.#apply(update);
  }

  #heartbeat(beat) {
    this.#timeout = beat.timeout;
    if (beat.sequence < this.#newest) return;
    if (beat.sequence > this.#newest || (!this.#load && !this.#agrees(beat))) this.#hide(beat.sequence);
    this.description = beat.description;
  }

  #page(page) {
    const load = this.#load;
    if (!load || page.sequence < load.since) return;
    if (page.offset === 0) {
      this.#entries.clear();
      [this.#digest, load.snapshot, load.offset] = [0n, page.sequence, 0];
    }
    if (page.sequence !== load.snapshot || page.offset !== load.offset) return;
    this.#apply(page);
    load.offset += page.marks.length;
    if (load.offset < page.count) {
      load.askAt = load.tries = 0;
    } else if (this.#agrees(page)) {
      for (const update of load.kept) if (update.sequence > page.sequence) this.#apply(update);
      this.#load = null;
    } else {
      [load.snapshot, load.offset] = [null, 0];
    }
  }

  #hide(since) {
    this.#load = { since, kept: [], snapshot: null, offset: 0, askAt: 0, tries: 0 };
  }

  #apply({ hashes, marks, sequence, description }) {
    const term = (hash, mark) => (mark ? hash * BigInt(2 * mark + 1) : 0n);
    marks.forEach((byte, at) => {
      const [hash, mark] = [hashes.readBigUInt64LE(8 * at), byte & 7];
      this.#digest = BigInt.asUintN(64, this.#digest + term(hash, mark) - term(hash, this.#entries.get(hash)));
      if (mark) this.#entries.set(hash, mark);
      else this.#entries.delete(hash);
    });
    this.#sequence = sequence;
    this.description = description ?? this.description;
  }

  #agrees({ count, digest }) {
    return count === this.#entries.size && digest.readBigUInt64LE() === this.#digest;
  }
}

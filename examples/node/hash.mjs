// "The canonical hash" in schemas/README.md.

import { deriveKey, keyedHash } from "./blake3.mjs";

const P = 2n ** 61n - 1n;

export class CanonicalHash {
  constructor(secret) {
    const material = deriveKey("kvbus canonical hash 1", Buffer.from(secret));
    this.base = 2n + (material.readBigUInt64LE(0) % (P - 3n));
    this.sipKey = [material.readBigUInt64LE(8), material.readBigUInt64LE(16)];
    this.digestKey = material.subarray(24, 56);
    this.fingerprint = material.toString("hex", 56);
  }

  digest(...texts) {
    const parts = texts.flatMap((text) => {
      const length = Buffer.alloc(4);
      length.writeUInt32LE(Buffer.byteLength(text));
      return [length, Buffer.from(text)];
    });
    return keyedHash(this.digestKey, Buffer.concat(parts)).readBigUInt64LE(0) % P;
  }

  // Gives hash(n) for this prompt.
  prefixes({ model, adapter, salt, tokens, media = [] }) {
    const marks = new Map(media.map(({ id, offset }) => [offset, this.digest("media", id)]));
    const states = [this.digest("scope", model, adapter ?? "", salt ?? "")];
    tokens.forEach((token, at) => states.push((states[at] * this.base + BigInt(token) + (marks.get(at) ?? 0n)) % P));
    return (length) => siphash13(this.sipKey, states[length]);
  }
}

// Of one 8-byte word.
function siphash13([k0, k1], word) {
  const v = BigUint64Array.of(
    k0 ^ 0x736f6d6570736575n,
    k1 ^ 0x646f72616e646f6dn,
    k0 ^ 0x6c7967656e657261n,
    k1 ^ 0x7465646279746573n,
  );
  const rotate = (at, bits) => (v[at] = (v[at] << bits) | (v[at] >> (64n - bits)));
  const mix = (a, b, bits) => {
    v[a] += v[b];
    rotate(b, bits);
    v[b] ^= v[a];
  };
  const round = () => {
    mix(0, 1, 13n), rotate(0, 32n), mix(2, 3, 16n);
    mix(0, 3, 21n), mix(2, 1, 17n), rotate(2, 32n);
  };
  for (const block of [word, 8n << 56n]) {
    v[3] ^= block;
    round();
    v[0] ^= block;
  }
  v[2] ^= 0xffn;
  round(), round(), round();
  return v[0] ^ v[1] ^ v[2] ^ v[3];
}

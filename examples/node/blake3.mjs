// BLAKE3's two keyed modes, with 64 bytes of output. In a program of your own, use a package.

const IV = [0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19];
const PERMUTATION = [2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8];
const [CHUNK_START, CHUNK_END, PARENT, ROOT, KEYED, CONTEXT, MATERIAL] = [1, 2, 4, 8, 16, 32, 64];

export function keyedHash(key, data) {
  return bytes(tree(words(key, 8), data, 0, KEYED, ROOT));
}

export function deriveKey(context, data) {
  const key = tree(IV, Buffer.from(context), 0, CONTEXT, ROOT).slice(0, 8);
  return bytes(tree(key, data, 0, MATERIAL, ROOT));
}

function tree(key, data, chunk, mode, root) {
  if (data.length > 1024) {
    let left = 1024;
    while (2 * left < data.length) left *= 2;
    const half = (from, to) => tree(key, data.subarray(from, to), chunk + from / 1024, mode, 0).slice(0, 8);
    return compress(key, [...half(0, left), ...half(left, data.length)], 0, 64, mode | PARENT | root);
  }
  for (let at = 0, state = key; ; at += 64) {
    const [block, last] = [data.subarray(at, at + 64), at + 64 >= data.length];
    const flags = mode | (at ? 0 : CHUNK_START) | (last ? CHUNK_END | root : 0);
    state = compress(state.slice(0, 8), words(block, 16), chunk, block.length, flags);
    if (last) return state;
  }
}

function compress(chain, block, counter, length, flags) {
  const v = Uint32Array.of(...chain, ...IV.slice(0, 4), counter, 0, length, flags);
  const right = (word, bits) => (word >>> bits) | (word << (32 - bits));
  for (let round = 0; round < 7; round++) {
    for (let step = 0; step < 8; step++) {
      // Four columns, and then four diagonals.
      const [a, b, c, d] = [0, 1, 2, 3].map((row) => 4 * row + ((step + (step < 4 ? 0 : row)) % 4));
      for (const [word, first, second] of [[block[2 * step], 16, 12], [block[2 * step + 1], 8, 7]]) {
        v[a] += v[b] + word;
        v[d] = right(v[d] ^ v[a], first);
        v[c] += v[d];
        v[b] = right(v[b] ^ v[c], second);
      }
    }
    block = PERMUTATION.map((from) => block[from]);
  }
  return v.map((word, at) => word ^ (at < 8 ? v[at + 8] : chain[at - 8]));
}

function words(data, count) {
  const padded = Buffer.concat([data], 4 * count);
  return Array.from({ length: count }, (_, at) => padded.readUInt32LE(4 * at));
}

function bytes(state) {
  const data = Buffer.alloc(64);
  state.forEach((word, at) => data.writeUInt32LE(word, 4 * at));
  return data;
}

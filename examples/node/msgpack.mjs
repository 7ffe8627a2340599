// As much MessagePack as the stream needs. In a program of your own, use a package.

export function decode(data) {
  let at = 0;
  const take = (size) => data.subarray(at, (at += size));
  const narrow = (big) => (Number.isSafeInteger(Number(big)) ? Number(big) : big);
  const unsigned = (size) => (size < 8 ? take(size).readUIntBE(0, size) : narrow(take(8).readBigUInt64BE()));
  const signed = (size) => (size < 8 ? take(size).readIntBE(0, size) : narrow(take(8).readBigInt64BE()));
  const array = (length) => Array.from({ length }, value);
  const map = (length) => Object.fromEntries(Array.from({ length }, () => [value(), value()]));

  function value() {
    const tag = data[at++];
    if (tag < 0x80) return tag;
    if (tag < 0x90) return map(tag & 15);
    if (tag < 0xa0) return array(tag & 15);
    if (tag < 0xc0) return take(tag & 31).toString();
    if (tag < 0xc4) return [null, null, false, true][tag & 3];
    if (tag < 0xc7) return take(unsigned(1 << (tag - 0xc4)));
    if (tag < 0xca) return take(unsigned(1 << (tag - 0xc7)) + 1); // an extension
    if (tag < 0xcc) return tag === 0xca ? take(4).readFloatBE() : take(8).readDoubleBE();
    if (tag < 0xd0) return unsigned(1 << (tag - 0xcc));
    if (tag < 0xd4) return signed(1 << (tag - 0xd0));
    if (tag < 0xd9) return take((1 << (tag - 0xd4)) + 1); // an extension
    if (tag < 0xdc) return take(unsigned(1 << (tag - 0xd9))).toString();
    if (tag < 0xde) return array(unsigned(2 << (tag - 0xdc)));
    if (tag < 0xe0) return map(unsigned(2 << (tag - 0xde)));
    return tag - 256;
  }
  return value();
}

// Of maps, arrays, text and whole numbers.
export function encode(value) {
  const head = (tag, size, number) => Buffer.from(tag + number.toString(16).padStart(2 * size, "0"), "hex");
  if (typeof value === "string") return Buffer.concat([head("db", 4, Buffer.byteLength(value)), Buffer.from(value)]);
  if (typeof value !== "object") return head("cf", 8, value);
  if (Array.isArray(value)) return Buffer.concat([head("dd", 4, value.length), ...value.map(encode)]);
  const pairs = Object.entries(value);
  return Buffer.concat([head("df", 4, pairs.length), ...pairs.flatMap((pair) => pair.map(encode))]);
}

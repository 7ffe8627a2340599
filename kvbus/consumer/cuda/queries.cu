// The kernels that hash and match a batch. See queries.py.
//
// The hash is linear. So all the tokens are scanned as one sequence, with no regard to where prompts start,
// and a prompt's state follows from the scan at its two ends. The scan is a tree of levels: the first has an
// item for each run of 16 tokens, and each further one an item for each 16 of the last. An item is the
// polynomial of the tokens from the start of its group of 16 items to its own end.
namespace kvbus {

constexpr uint64_t kFan = 16, kFanBits = 4;

struct Secret {
    uint64_t key0, key1;
    uint64_t powers[16][kFan];  // base^(j * 16^i)

    uint64_t times_power(uint64_t x, uint64_t exponent) const {
        for (int level = 0; exponent; ++level, exponent >>= kFanBits)
            if (exponent % kFan) x = multiply_add(x, powers[level][exponent % kFan], 0);
        return x;
    }
};

struct Column {
    Table* table;  // null if the worker cannot match
    uint64_t capacity, block_size, lookahead, reserve, whole_prompts;
};

// How to answer. A plain match has one cell for each worker; a survey has one for each tier, and the reach.
constexpr uint64_t kSurvey = 1, kKeepReserve = 2;

struct Media {
    uint64_t position, mark;
};

template <class Token>
struct alignas(16) Run {
    Token tokens[kFan];
};

// The polynomial of the first `count` tokens of a run. Their bits are added to `bits`.
template <class Token>
uint64_t run_sum(const Secret& secret, const Token* tokens, uint64_t count, uint64_t& bits) {
    u128 sum = 0;
    auto add = [&](Token token, uint64_t exponent) {
        bits |= token, sum += u128(secret.powers[0][exponent]) * uint32_t(token);
    };
    if (count == kFan && reinterpret_cast<uint64_t>(tokens) % 16 == 0) {
        const Run<Token> run = *reinterpret_cast<const Run<Token>*>(tokens);  // in 16-byte loads
        for (uint64_t i = 0; i < kFan; ++i) add(run.tokens[i], kFan - 1 - i);
    } else {
        for (uint64_t i = 0; i < count; ++i) add(tokens[i], count - 1 - i);
    }
    return reduce_wide(sum);
}

struct Sequence {
    const Secret& secret;
    const void* tokens;
    uint64_t size, token_bytes;
    const uint64_t* levels;

    uint64_t run(uint64_t number, uint64_t count, uint64_t& bits) const {
        if (token_bytes == 8) return run_sum(secret, static_cast<const uint64_t*>(tokens) + number * kFan, count, bits);
        return run_sum(secret, static_cast<const uint32_t*>(tokens) + number * kFan, count, bits);
    }

    // The polynomial of the tokens before `end`: one item for each hexadecimal digit of it.
    uint64_t scan(uint64_t end) const {
        uint64_t bits = 0, digit = end % kFan;
        uint64_t sum = run(end / kFan, digit, bits), weight = secret.powers[0][digit];
        const uint64_t* level = levels;
        uint64_t items = size / kFan;
        for (int height = 1; end /= kFan; ++height, level += items, items /= kFan) {
            if (!(digit = end % kFan)) continue;
            sum = multiply_add(level[end - 1], weight, sum);
            weight = multiply_add(weight, secret.powers[height][digit], 0);
        }
        return sum;
    }
};

struct ScannedPrefixes {
    const Sequence& sequence;
    uint64_t start, size;
    uint64_t lead;  // the scope's first state, less the scan at `start`
    const Media *media, *media_end;

    uint64_t hash(uint64_t length) const {
        const Secret& secret = sequence.secret;
        uint64_t state = reduce(secret.times_power(lead, length) + sequence.scan(start + length));
        for (const Media* item = media; item != media_end && item->position < length; ++item)
            state = reduce(state + secret.times_power(item->mark, length - 1 - item->position));
        return siphash13(secret.key0, secret.key1, state);
    }
};

struct GivenPrefixes {
    const uint64_t* hashes;
    uint64_t step, size;

    uint64_t hash(uint64_t length) const { return hashes[length / step - 1]; }
};

// As on the CPU: gallop and bisect to the deepest entry, then walk back to the resumable ones.
template <class Prefixes>
void search(const Prefixes& prefixes, const Column& worker, uint64_t how, int* cells) {
    const uint64_t reserve = how & kKeepReserve ? worker.reserve : 0;
    const uint64_t kept = reserve > worker.lookahead ? reserve : worker.lookahead;
    if (prefixes.size < kept + worker.block_size) return;
    auto mark_at = [&](uint64_t blocks) {
        return worker.table->mark(prefixes.hash(blocks * worker.block_size + worker.lookahead), worker.capacity);
    };

    uint64_t present = 0, absent = (prefixes.size - kept) / worker.block_size + 1;
    uint8_t mark = kRemoved;
    while (absent - present > 1) {
        const uint64_t leap = present ? 2 * present : 1, blocks = leap < absent ? leap : (present + absent) / 2;
        if (const uint8_t found = mark_at(blocks)) present = blocks, mark = found;
        else absent = blocks;
    }
    if (!present) return;
    if (how & kSurvey) cells[kTiers] = int(present * worker.block_size);
    if (worker.whole_prompts && !worker.lookahead && (present + 1) * worker.block_size == prefixes.size)
        if (const uint8_t last = mark_at(present + 1); last > 1 && last < mark) mark = last;

    for (int tier = kTiers - 1;; mark = mark_at(present)) {
        for (; mark && mark <= tier + 1; --tier) {
            cells[how & kSurvey ? tier : 0] = int(present * worker.block_size);
            if (tier == 0 || !(how & kSurvey)) return;
        }
        if (--present == 0) return;
    }
}

inline void clear(int* cells, uint64_t count) {
    for (uint64_t i = 0; i < count; ++i) cells[i] = 0;
}

// A thread for each run, of which the last may be short. A token above `most`, a mask, sets `bad`.
extern "C" __global__ void sum_runs(uint64_t threads, const Secret* secret, const void* tokens, uint64_t size,
                                    uint64_t token_bytes, uint64_t most, uint64_t* levels, uint64_t* bad) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    const bool whole = i < size / kFan;
    uint64_t bits = 0;
    const uint64_t sum = Sequence{*secret, tokens, size, token_bytes, levels}.run(i, whole ? kFan : size % kFan, bits);
    if (whole) levels[i] = sum;
    if (bits > most) atomicMax(bad, 1ull);
}

// A thread for each group of a level's items. A whole group's total is an item of the next level.
extern "C" __global__ void scan_level(uint64_t threads, const Secret* secret, uint64_t* level, uint64_t items,
                                      uint64_t height) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    uint64_t* group = level + i * kFan;
    const uint64_t count = i < items / kFan ? kFan : items % kFan, weight = secret->powers[height][1];
    uint64_t sum = 0;
    for (uint64_t j = 0; j < count; ++j) group[j] = sum = multiply_add(sum, weight, group[j]);
    if (count == kFan) level[items + i] = sum;
}

// A thread for each prompt and worker. Prompt p has the media from `media_offsets[p]` to the next.
extern "C" __global__ void match_prompts(uint64_t threads, const Secret* secret, const void* tokens, uint64_t size,
                                         uint64_t token_bytes, const uint64_t* levels, const uint64_t* offsets,
                                         const uint64_t* states, uint64_t scopes, const uint64_t* media_offsets,
                                         const Media* media, const Column* columns, uint64_t width, uint64_t how,
                                         int* answers) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    const uint64_t prompt = i / width, cell_count = how & kSurvey ? kTiers + 1 : 1;
    const Column worker = columns[i % width];
    int* cells = answers + i * cell_count;
    clear(cells, cell_count);
    if (!worker.table) return;

    const Sequence sequence{*secret, tokens, size, token_bytes, levels};
    const uint64_t start = offsets[prompt], before = sequence.scan(start);
    states += prompt * scopes;
    for (uint64_t scope = 0; scope < scopes; ++scope) {
        if (scope && states[scope] == states[scope - 1]) break;  // the rest is padding
        const ScannedPrefixes prefixes{sequence, start, offsets[prompt + 1] - start,
                                       reduce(reduce(states[scope]) + kPrime - before),
                                       media + media_offsets[prompt], media + media_offsets[prompt + 1]};
        search(prefixes, worker, how, cells);
    }
}

// A thread for each worker, whose block size and lookahead must be multiples of `step`. `how` is a survey.
extern "C" __global__ void match_hashes(uint64_t threads, const uint64_t* hashes, uint64_t step, uint64_t size,
                                        const Column* columns, uint64_t how, int* answers) {
    const uint64_t i = thread_number();
    if (i >= threads) return;
    int* cells = answers + i * (kTiers + 1);
    clear(cells, kTiers + 1);
    if (columns[i].table) search(GivenPrefixes{hashes, step, size}, columns[i], how, cells);
}

}  // namespace kvbus

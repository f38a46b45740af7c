// Huffman unpacking in eight lanes. A lookup waits for the one before it, so four bit streams leave
// a core half idle. A decoder that starts in the middle of a stream soon falls into step with its
// codes, though, so each stream gets a second lane there. That lane's symbols count only if the
// first lane arrives at exactly the bit where they begin.
#if defined(__x86_64__)

#include "avx512.h"
#include "huffman_loops.h"
#include "scratch.h"

namespace gpuarr::avx512 {
namespace {

constexpr u32 kLanes = 8;
constexpr u32 kRounds = 8;
constexpr u32 kBatchLookups = kRounds * loops::kCodesPerWord;
constexpr i32 kBatchBits = kBatchLookups * kMaxCodeBits;
constexpr u32 kBatchRoom = kBatchLookups * HuffmanLookup::kMaxSymbols + sizeof(Vector);
constexpr i32 kShortestStreamBits = 8 * kBatchBits;

// Places count the bits that lie below them, from the start of the first stream.
struct Lane {
  i32 place, stop;
  u8* out;
  const u8* out_end;
  bool running = true;
};

struct SecondHalves {
  u8 symbols[4][kMaxStreamBytes / 4 + kBatchRoom];
};

inline const u8* word_below(const u8* base, i32 place) { return base + (place + 7) / 8 - 8; }
inline u64 window_at(const u8* base, i32 place) {
  return (load_le<8>(word_below(base, place)) | 1) << (-place & 7);
}

// The next lookups of every lane. Keeping the entries whole leaves registers for eight windows.
struct Batch {
  alignas(64) u64 entries[kLanes][kBatchLookups];
  i32 ends[kLanes];

  AVX512 __attribute__((noinline)) void look_up(const u64* table, const u8* base, const Lane* lanes,
                                                Upcoming& upcoming) {
    const u8* in[kLanes];
    u64 windows[kLanes];
#pragma GCC unroll 8
    for (u32 k = 0; k < kLanes; k++) {
      in[k] = word_below(base, lanes[k].place);
      windows[k] = window_at(base, lanes[k].place);
    }
    u64 unused_bits = 64 - kMaxCodeBits;
    asm("" : "+r"(unused_bits));  // a shift by a register needs no copy of the window
    for (size_t first = 0; first < kBatchLookups; first += loops::kCodesPerWord) {
#pragma GCC unroll 5
      for (size_t i = 0; i < loops::kCodesPerWord; i++) {
#pragma GCC unroll 8
        for (u32 k = 0; k < kLanes; k++) {
          const u64 entry = table[windows[k] >> unused_bits];
          windows[k] <<= entry & 63;
          entries[k][first + i] = entry;
          asm volatile(""
                       : "+r"(windows[k]));  // or the compiler reorders, and runs out of registers
        }
      }
#pragma GCC unroll 8
      for (u32 k = 0; k < kLanes; k++) {
        const u64 used = u64(__builtin_ctzll(windows[k]));
        in[k] -= used / 8;
        windows[k] = (load_le<8>(in[k]) | 1) << used % 8;
      }
      upcoming.fetch_row();
    }
#pragma GCC unroll 8
    for (u32 k = 0; k < kLanes; k++)
      ends[k] = i32(8 * (in[k] + 8 - base)) - __builtin_ctzll(windows[k]);
  }

  // Gives a lane its symbols. The first entry that would pass its stop or its room ends its run.
  AVX512 void deliver(u32 k, Lane& lane) const {
    static constexpr Pattern kCount = [](u32 i) { return i & 8 ? 15 : 7; };
    static constexpr Pattern kSymbolNumber = [](u32 i) { return i % 8 - 1; };
    u8* out = lane.out;
    if (ends[k] >= lane.stop && lane.out_end - out >= kBatchRoom) {
      for (u32 i = 0; i < kBatchLookups; i += 8) {
        const Vector v = load(entries[k] + i);
        const u64 symbols = _mm512_cmpgt_epu8_mask(_mm512_shuffle_epi8(v, load(kCount.bytes)),
                                                   load(kSymbolNumber.bytes));
        store(out, _mm512_mask_compress_epi8(v, symbols, v));
        out += __builtin_popcountll(symbols);
      }
      lane.place = ends[k];
    } else {
      for (const u64 entry : entries[k]) {
        if (lane.place - u8(entry) < lane.stop || lane.out_end - out < 8) break;
        store_le<8>(out, entry >> 8);
        out += entry >> 56;
        lane.place -= u8(entry);
      }
      lane.running = false;
    }
    lane.out = out;
  }
};

// Takes the first lane of a stream to its stop, and on past the second's symbols if they follow.
AVX512 void join(const HuffmanLookup& lookup, const u8* base, Lane& first, const Lane& second,
                 const u8* second_symbols) {
  while (first.place > first.stop && first.out != first.out_end) {
    const u8 symbol = u8(lookup.table()[window_at(base, first.place) >> (64 - kMaxCodeBits)] >> 8);
    *first.out++ = symbol;
    first.place -= lookup.lengths[symbol];
  }
  const ptrdiff_t count = second.out - second_symbols;
  if (first.place != first.stop || count > first.out_end - first.out) return;
  first.out = std::copy_n(second_symbols, count, first.out);
  first.place = second.place;
}

AVX512 void decode_halves(const HuffmanLookup& lookup, const u8* const* quarters,
                          loops::HuffmanCursor* cursors, Upcoming& upcoming) {
  const u8* const base = quarters[0];
  auto& halves = thread_scratch<SecondHalves>().symbols;
  Lane lanes[kLanes];
  for (u32 q = 0; q < 4; q++) {
    // Codes of one length never fall into step, but they start in step after this many bits.
    constexpr i32 kMultipleOfLengths = 840;
    const i32 start = i32(8 * (quarters[q] - base));
    const i32 bits = bits_below_mark(quarters[q], u32(quarters[q + 1] - quarters[q]));
    const i32 middle =
        start + bits - (bits + kBatchBits) / 2 / kMultipleOfLengths * kMultipleOfLengths;
    lanes[q] = {start + bits, 0, cursors[q].out, cursors[q].out_end};
    // A lane reads a batch beyond its stop, which must not be before the first stream.
    lanes[4 + q] = {middle, larger(start, kBatchBits), halves[q], std::end(halves[q])};
  }

  Batch batch;
  batch.look_up(lookup.table(), base, lanes, upcoming);
  for (u32 q = 0; q < 4; q++) {
    lanes[q].stop = lanes[4 + q].place = batch.ends[4 + q];  // in step by now, most likely
    batch.deliver(q, lanes[q]);
  }
  for (bool running = true; running;) {
    batch.look_up(lookup.table(), base, lanes, upcoming);
    running = false;
    for (u32 k = 0; k < kLanes; k++) {
      if (lanes[k].running) batch.deliver(k, lanes[k]);
      running |= lanes[k].running;
    }
  }

  for (u32 q = 0; q < 4; q++) {
    join(lookup, base, lanes[q], lanes[4 + q], halves[q]);
    cursors[q].in = word_below(base, lanes[q].place);
    cursors[q].window = window_at(base, lanes[q].place);
    cursors[q].out = lanes[q].out;
  }
}

}  // namespace

AVX512 bool huffman_decode(const HuffmanLookup& lookup, const u8* const* quarters, u32 count,
                           Upcoming& upcoming, u8* out) {
  loops::HuffmanCursor cursors[4];
  if (!loops::huffman_open(quarters, count, out, cursors)) return false;
  bool long_enough = true;
  for (u32 q = 0; q < 4; q++)
    long_enough &= 8 * (quarters[q + 1] - quarters[q]) >= kShortestStreamBits;
  if (long_enough) decode_halves(lookup, quarters, cursors, upcoming);
  return loops::huffman_complete(lookup, cursors, upcoming);
}

}  // namespace gpuarr::avx512

#endif

// Huffman bit packing and unpacking on the CPU.
#pragma once

#include <algorithm>

#include "../format/stream.h"
#include "kernels.h"
#include "loops.h"

namespace gpuarr {

// Maps the next 11 bits to all the symbols, up to six, whose codes lie wholly within them.
// An entry's bytes are: the bits used, the symbols, how many they are.
struct HuffmanLookup {
  static constexpr u32 kMaxSymbols = 6;
  // The table for k bits starts at 1 << k. The shorter ones only serve to build the longest.
  alignas(64) u64 entries[2 << kMaxCodeBits];
  u8 lengths[256];

  const u64* table() const { return entries + (1 << kMaxCodeBits); }
};

namespace loops {

constexpr u32 kCodesPerWord = 5;  // 5 * 11 bits and 7 left over fit in 64

GPUARR_LOOP u8* huffman_encode(const u8* symbols, u32 count, const HuffmanCodes& table,
                               const u64* pairs, Lookahead& ahead, u8* out) {
  const u64* const codes = table.entries;
  // Bits enter at the top of `pending`. Summing whole entries sums their lengths in the low bits.
  u64 pending = 0, total = 0;
  const auto append = [&](u64 group, u64 sum) __attribute__((always_inline)) {
    pending = pending >> (sum & 63) | (group & ~u64(255));
    const u32 whole_bytes = u32(total) / 8;
    total += sum;
    store_le<8>(out + whole_bytes, pending >> ((8 * whole_bytes - total) & 63));
  };
  const u8* at = symbols + count;
  const auto append_each = [&](u32 many) __attribute__((always_inline)) {
    u64 group = codes[at[-1]], sum = group;
    for (int i = 2; i <= int(many); i++) {
      const u64 code = codes[at[-i]];
      group = group >> (code & 63) | code;
      sum += code;
    }
    append(group, sum);
    at -= many;
  };
  for (; count % (pairs ? 8 : 2 * kCodesPerWord); count--) append_each(1);
  uintptr_t next = ahead.at ? ahead.at : reinterpret_cast<uintptr_t>(symbols);
  const u32 step = pairs ? ahead.step : smaller(64u, ahead.step * 2 * kCodesPerWord / 8);
  const auto fetch = [&]() __attribute__((always_inline)) {
    __builtin_prefetch(reinterpret_cast<const void*>(next += step), 0, 2);
  };
  while (pairs && at != symbols) {
    fetch();
    u64 group = pairs[load_le<2>(at - 2)], sum = group;
    for (int i = 4; i <= 8; i += 2) {
      const u64 pair = pairs[load_le<2>(at - i)];
      group = group >> (pair & 63) | pair;
      sum += pair;
    }
    if (__builtin_expect(u32(sum) <= 56, 1)) {
      append(group, u32(sum));  // two codes reach down to where missing ones are counted
      at -= 8;
    } else {
      append_each(4), append_each(4);
    }
  }
  while (at != symbols) fetch(), append_each(kCodesPerWord), append_each(kCodesPerWord);
  if (ahead.at) ahead.at = next;
  append(u64(1) << 63, 1);
  const bool complete = !(total / kNoCode % kMaxStreamBytes);
  return complete ? out + divide_up(u32(total), 8u) : nullptr;
}

GPUARR_LOOP void huffman_prepare(const u8* lengths, HuffmanLookup& lookup) {
  std::memcpy(lookup.lengths, lengths, 256);
  u8 by_length[kMaxCodeBits + 1][256];
  u32 counts[kMaxCodeBits + 1] = {};
  for (u32 symbol = 0; symbol < 256; symbol++) {
    if (const u32 length = lengths[symbol]) by_length[length][counts[length]++] = u8(symbol);
  }
  u32 shortest = 1;
  while (!counts[shortest]) shortest++;

  const auto prepend = [](u64 first, u64 rest) {
    constexpr u64 kSymbols = 0x00FFFFFFFFFFFF00;
    return ((rest & kSymbols) << 8) + (rest & ~kSymbols) + first;
  };
  lookup.entries[1] = 0;
  for (u32 bits = 1; bits <= kMaxCodeBits; bits++) {
    if (bits < kMaxCodeBits && bits + larger(shortest, 2u) > kMaxCodeBits) continue;
    // Short codes come last in canonical order, so the table fills from its end.
    u64* const start = lookup.entries + (1 << bits);
    u64* __restrict at = start + (1 << bits);
    for (u32 length = shortest; length <= bits; length++) {
      const size_t span = size_t(1) << (bits - length);
      for (u32 i = counts[length]; i--;) {
        const u64 first = u64(1) << 56 | u64(by_length[length][i]) << 8 | length;
        at -= span;
        if (length > 1 || bits == 1) {
          for (size_t j = 0; j < span; j++) at[j] = prepend(first, lookup.entries[span + j]);
        } else {
          // A one-bit code gives up a second bit of look-ahead, which caps an entry at six.
          for (size_t j = 0; j < span; j++) at[j] = prepend(first, lookup.entries[(span + j) / 2]);
        }
      }
    }
    std::memset(start, 0, size_t(at - start) * sizeof(u64));
  }
}

// Reads one bit stream from its end. `window` holds the word at `in`, shifted left past the bits
// already used, with a 1 below it whose place counts those bits.
struct HuffmanCursor {
  const u8* in;
  u64 window;
  u8* out;
  const u8 *start, *out_end;

  GPUARR_LOOP u64 peek(const u64* table) const { return table[window >> (64 - kMaxCodeBits)]; }
  GPUARR_LOOP void step(const u64* table) {
    const u64 entry = peek(table);
    window <<= entry & 63;
    store_le<8>(out, entry >> 8 | entry << 56);  // a rotation needs no spare register
    out += entry >> 56;
  }
  GPUARR_LOOP void refill() {
    const u64 used = u64(__builtin_ctzll(window));
    in -= used / 8;
    window = (load_le<8>(in) | 1) << used % 8;
  }
  // How many rounds of five steps and a refill cannot leave the buffers.
  GPUARR_LOOP size_t safe_rounds(const u8* in_floor) const {
    const size_t room = size_t(out_end - out);
    if (room < 8) return 0;
    return smaller(size_t(in - in_floor) / 7,
                   (room - 8) / (kCodesPerWord * HuffmanLookup::kMaxSymbols));
  }
};

// Steps the streams in turn, which hides each lookup's latency, until one of them nears its end.
template <class... Cursors>
GPUARR_LOOP void huffman_advance(const u64* table, const u8* in_floor, Upcoming& upcoming,
                                 Cursors&... cursors) {
  while (size_t rounds = std::min({cursors.safe_rounds(in_floor)...})) {
    for (; rounds; rounds--) {
#pragma GCC unroll 5
      for (u32 i = 0; i < kCodesPerWord; i++) (cursors.step(table), ...);
      (cursors.refill(), ...);
      if (sizeof...(cursors) == 4) upcoming.fetch_row();
    }
  }
}

GPUARR_LOOP bool huffman_finish(const HuffmanLookup& lookup, HuffmanCursor cursor) {
  const auto bits_left = [&] {
    return 8 * (cursor.in + 8 - cursor.start) - __builtin_ctzll(cursor.window);
  };
  while (cursor.out != cursor.out_end) {
    if (bits_left() <= 0) return false;
    const u8 symbol = u8(cursor.peek(lookup.table()) >> 8);
    *cursor.out++ = symbol;
    cursor.window <<= lookup.lengths[symbol];
    cursor.refill();
  }
  return bits_left() == 0;
}

// Takes the four streams from where they are to their ends. True if each ends with its output.
GPUARR_LOOP bool huffman_complete(const HuffmanLookup& lookup, const HuffmanCursor* cursors,
                                  Upcoming& upcoming) {
  HuffmanCursor a = cursors[0], b = cursors[1], c = cursors[2], d = cursors[3];
  const u8* const in_floor = a.start - 16;
  const u64* const table = lookup.table();
  huffman_advance(table, in_floor, upcoming, a, b, c, d);
  // Streams of unlike content end far apart. One that is done moves to the back.
  if (!a.safe_rounds(in_floor))
    std::swap(a, d);
  else if (!b.safe_rounds(in_floor))
    std::swap(b, d);
  else if (!c.safe_rounds(in_floor))
    std::swap(c, d);
  huffman_advance(table, in_floor, upcoming, a, b, c);
  if (!a.safe_rounds(in_floor))
    std::swap(a, c);
  else if (!b.safe_rounds(in_floor))
    std::swap(b, c);
  huffman_advance(table, in_floor, upcoming, a, b);
  if (!a.safe_rounds(in_floor)) std::swap(a, b);
  huffman_advance(table, in_floor, upcoming, a);
  return huffman_finish(lookup, a) && huffman_finish(lookup, b) && huffman_finish(lookup, c) &&
         huffman_finish(lookup, d);
}

GPUARR_LOOP bool huffman_open(const u8* const* quarters, u32 count, u8* out,
                              HuffmanCursor* cursors) {
  for (u32 q = 0; q < 4; q++) {
    if (bits_below_mark(quarters[q], u32(quarters[q + 1] - quarters[q])) < 0) return false;
    const u8* in = quarters[q + 1] - 8;
    cursors[q] = {in, (load_le<8>(in) | 1) << (8 - top_bit(in[7])), out + quarter_start(count, q),
                  quarters[q], out + quarter_start(count, q + 1)};
  }
  return true;
}

GPUARR_LOOP bool huffman_decode(const HuffmanLookup& lookup, const u8* const* quarters, u32 count,
                                Upcoming& upcoming, u8* out) {
  HuffmanCursor cursors[4];
  return huffman_open(quarters, count, out, cursors) && huffman_complete(lookup, cursors, upcoming);
}

}  // namespace loops
}  // namespace gpuarr

// Finite State Entropy tables, as zstd uses them for Huffman weights and sequence codes.
#pragma once

#include "bits.h"

namespace gpuarr {

constexpr u32 kMinFseLog = 5;
constexpr u32 kMaxFseLog = 8;
constexpr u32 kMaxFseSymbols = 53;

// Shares of 1 << log states. zstd's "less than one" share is outside gpuarr's subset.
struct FseShares {
  u32 log;
  u32 symbols;  // the last one has a share
  u16 share[kMaxFseSymbols];
};

// Needs between 2 and 1 << log symbols with a count.
GPUARR_SHARED void share_states(const u32* counts, u32 symbols, u32 log, FseShares& out) {
  while (!counts[symbols - 1]) symbols--;
  u32 total = 0, given = 0;
  for (u32 s = 0; s < symbols; s++) total += counts[s];
  for (u32 s = 0; s < symbols; s++) {
    const u32 nearest = ((counts[s] << log) + total / 2) / total;
    given += out.share[s] = u16(counts[s] ? larger(nearest, 1u) : 0);
  }
  // The largest share absorbs the rounding error, where it costs least.
  while (given != 1u << log) {
    u32 top = 0;
    for (u32 s = 1; s < symbols; s++) top = out.share[s] > out.share[top] ? s : top;
    const i32 change = larger(i32(1u << log) - i32(given), -larger(out.share[top] / 4, 1));
    out.share[top] = u16(out.share[top] + change);
    given += change;
  }
  out.log = log;
  out.symbols = symbols;
}

// Writes at most 80 bytes, and returns their end.
GPUARR_SHARED u8* write_shares(const FseShares& shares, u8* out) {
  BitWriter writer(out);
  writer.add(shares.log - kMinFseLog, 4);
  u32 left = 1u << shares.log;
  for (u32 s = 0; left; s++) {
    const u32 value = shares.share[s] + 1u;
    const u32 bits = top_bit(left + 1);
    const u32 short_values = (2u << bits) - 2 - left;
    if (value < short_values) {
      writer.add(value, bits);
    } else {
      writer.add(value >> bits ? value + short_values : value, bits + 1);
    }
    left -= shares.share[s];
    if (!shares.share[s]) {
      u32 more_zeros = 0;
      while (!shares.share[s + 1]) s++, more_zeros++;
      for (; more_zeros >= 3; more_zeros -= 3) writer.add(3, 2);
      writer.add(more_zeros, 2);
    }
    writer.flush();
  }
  return writer.finish();
}

// Returns the bytes read, or 0 if the description is invalid.
GPUARR_SHARED u32 read_shares(const u8* data, u32 size, u32 max_symbols, u32 max_log,
                              FseShares& out) {
  out.log = bits_at(data, size, 0, 4) + kMinFseLog;
  if (out.log > max_log) return 0;
  u32 position = 4, s = 0;
  for (u32 left = 1u << out.log; left;) {
    if (s >= max_symbols) return 0;
    const u32 bits = top_bit(left + 1);
    const u32 short_values = (2u << bits) - 2 - left;
    const u32 field = bits_at(data, size, i32(position), bits + 1);
    u32 value = field & ((1u << bits) - 1);
    position += bits;
    if (value >= short_values) {
      position++;
      value = field >> bits ? field - short_values : field;
    }
    if (!value) return 0;
    out.share[s++] = u16(value - 1);
    left -= value - 1;
    for (u32 zeros = 3; value == 1 && zeros == 3; position += 2) {
      zeros = bits_at(data, size, i32(position), 2);
      if (s + zeros >= max_symbols) return 0;
      for (u32 i = 0; i < zeros; i++) out.share[s++] = 0;
    }
  }
  out.symbols = s;
  return position <= 8 * size ? divide_up(position, 8u) : 0;
}

// Calls place(state, symbol) once for every state, in zstd's spread order.
template <class Place>
GPUARR_SHARED void spread_symbols(const FseShares& shares, Place place) {
  const u32 states = 1u << shares.log, step = states / 2 + states / 8 + 3;
  u32 state = 0;
  for (u32 s = 0; s < shares.symbols; s++) {
    for (u32 i = 0; i < shares.share[s]; i++, state = (state + step) & (states - 1)) {
      place(state, u8(s));
    }
  }
}

struct FseDecoder {
  struct State {
    u8 symbol;
    u8 bits;
    u16 next_base;
  };
  u32 log;
  State states[1 << kMaxFseLog];

  GPUARR_SHARED void build_constant(u8 symbol) {
    log = 0;
    states[0] = {symbol, 0, 0};
  }

  // Uses `shares` up as its counters.
  GPUARR_SHARED void build(FseShares& shares) {
    log = shares.log;
    spread_symbols(shares, [&](u32 state, u8 symbol) { states[state].symbol = symbol; });
    for (u32 i = 0; i < 1u << log; i++) {
      const u32 rank = shares.share[states[i].symbol]++;
      states[i].bits = u8(log - top_bit(rank));
      states[i].next_base = u16((rank << states[i].bits) - (1u << log));
    }
  }

  GPUARR_SHARED u32 advance(u32 state, BackwardReader& reader) const {
    return states[state].next_base + reader.read(states[state].bits);
  }
};

// Runs the decoder's state machine backwards. Its states carry an extra top bit, 1 << log.
struct FseEncoder {
  struct Symbol {
    u16 first;  // of its states in `by_symbol`
    u16 share;
    u16 threshold;  // states below it shed one bit fewer
    u16 bits;
  };
  u32 log;
  Symbol symbols[kMaxFseSymbols];
  u8 by_symbol[1 << kMaxFseLog];
  u8 owner[1 << kMaxFseLog];

  GPUARR_SHARED void build_constant(u8 symbol) {
    log = 0;
    symbols[symbol] = {0, 1, 0, 0};
    by_symbol[0] = 0;
  }

  GPUARR_SHARED void build(const FseShares& shares) {
    log = shares.log;
    u32 end = 0;
    for (u32 s = 0; s < shares.symbols; s++) {
      const u32 share = shares.share[s], bits = share ? log - top_bit(share) : 0;
      end += share;
      symbols[s] = {u16(end), u16(share), u16(share << bits), u16(bits)};
    }
    spread_symbols(shares, [&](u32 state, u8 symbol) { owner[state] = symbol; });
    for (u32 state = 1u << log; state--;) by_symbol[--symbols[owner[state]].first] = u8(state);
  }

  // A symbol's lowest state, which always needs at least one bit to leave.
  GPUARR_SHARED u32 start(u32 symbol) const {
    return (1u << log) + by_symbol[symbols[symbol].first];
  }

  GPUARR_SHARED u32 push(u32 state, u32 symbol, BitWriter& writer) const {
    const Symbol entry = symbols[symbol];
    const u32 bits = entry.bits - (state < entry.threshold);
    writer.add(state, bits);
    return (1u << log) + by_symbol[entry.first + (state >> bits) - entry.share];
  }
};

}  // namespace gpuarr

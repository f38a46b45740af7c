// Huffman codes over bytes, and zstd's description of them.
#pragma once

#include "fse.h"

namespace gpuarr {

constexpr u32 kMaxCodeBits = 11;
constexpr u32 kMaxDescriptionBytes = 128;
constexpr u32 kWeightsLog = 6;

// Sorting these ascending orders symbols by count, with ties settled the same way everywhere.
GPUARR_SHARED constexpr u32 huffman_key(u32 count, u32 symbol) { return count << 8 | symbol; }

// Sets lengths[256] from the `used` >= 2 sorted keys of the symbols that occur.
// `tree` is working memory for `used` entries.
GPUARR_SHARED void huffman_lengths(const u32* sorted_keys, u32 used, u32* tree, u8* lengths) {
  // Two-queue merge. An entry of `tree` holds a node's weight, then its parent, then its depth.
  u32 leaf = 0, oldest = 0;
  for (u32 node = 0; node + 1 < used; node++) {
    u32 weight = 0;
    for (u32 child = 0; child < 2; child++) {
      if (leaf < used && (oldest == node || sorted_keys[leaf] >> 8 <= tree[oldest])) {
        weight += sorted_keys[leaf++] >> 8;
      } else {
        weight += tree[oldest];
        tree[oldest++] = node;
      }
    }
    tree[node] = weight;
  }
  tree[used - 2] = 0;
  for (u32 node = used - 2; node--;) tree[node] = tree[tree[node]] + 1;

  u32 leaves_at[kMaxCodeBits + 1];
  u32 unplaced = used, node = used - 2;
  for (u32 depth = 1, slots = 2; depth < kMaxCodeBits; depth++) {
    u32 inner = 0;
    while (node && tree[node - 1] == depth) node--, inner++;
    unplaced -= leaves_at[depth] = slots - inner;
    slots = 2 * inner;
  }
  leaves_at[kMaxCodeBits] = unplaced;

  // Deeper leaves were lifted to the limit, which overfills the code space. Each step moves the
  // longest shorter code down and gives its other half to one of them.
  u32 filled = 0;
  for (u32 depth = 1; depth <= kMaxCodeBits; depth++) {
    filled += leaves_at[depth] << (kMaxCodeBits - depth);
  }
  for (; filled > 1u << kMaxCodeBits; filled--) {
    u32 depth = kMaxCodeBits - 1;
    while (!leaves_at[depth]) depth--;
    leaves_at[depth]--;
    leaves_at[depth + 1] += 2;
    leaves_at[kMaxCodeBits]--;
  }

  for (u32 symbol = 0; symbol < 256; symbol++) lengths[symbol] = 0;
  leaf = 0;
  for (u32 depth = kMaxCodeBits; depth; depth--) {
    for (u32 i = 0; i < leaves_at[depth]; i++) lengths[sorted_keys[leaf++] & 255] = u8(depth);
  }
}

// zstd's canonical order: longest codes first, and by symbol within a length.
GPUARR_SHARED void huffman_codes(const u8* lengths, u16* codes) {
  u32 next[kMaxCodeBits + 1] = {};
  for (u32 symbol = 0; symbol < 256; symbol++) {
    if (lengths[symbol]) next[lengths[symbol]]++;
  }
  for (u32 length = kMaxCodeBits, first = 0; length; length--) {
    const u32 count = next[length];
    next[length] = first;
    first = (first + count) / 2;
  }
  for (u32 symbol = 0; symbol < 256; symbol++) {
    codes[symbol] = lengths[symbol] ? u16(next[lengths[symbol]]++) : u16(0);
  }
}

struct DescriptionWriter {
  FseShares shares;
  FseEncoder encoder;
  u32 counts[kMaxCodeBits + 1];
  u8 weights[256];
  u8 bytes[256];  // the description; the longest attempt needs more room than the longest result

  // Returns the size of the description, or 0 if zstd has no way to describe these lengths.
  GPUARR_SHARED u32 write(const u8* lengths) {
    u32 depth = 0, listed = 255, distinct = 0;
    for (u32 symbol = 0; symbol < 256; symbol++) depth = larger<u32>(depth, lengths[symbol]);
    while (!lengths[listed]) listed--;  // the last symbol's weight is implied
    for (u32 weight = 0; weight <= kMaxCodeBits; weight++) counts[weight] = 0;
    for (u32 symbol = 0; symbol < listed; symbol++) {
      weights[symbol] = u8(lengths[symbol] ? depth + 1 - lengths[symbol] : 0);
      distinct += !counts[weights[symbol]]++;
    }
    const u32 plain_size = 1 + divide_up(listed, 2u);
    if (distinct > 1 && listed > 16) {
      const u32 size = write_compressed(listed);
      if (size <= kMaxDescriptionBytes && (listed > 128 || size < plain_size)) return size;
    }
    if (listed > 128) return 0;
    weights[listed] = 0;
    bytes[0] = u8(127 + listed);
    for (u32 i = 0; i < listed; i += 2) bytes[1 + i / 2] = u8(weights[i] << 4 | weights[i + 1]);
    return plain_size;
  }

 private:
  GPUARR_SHARED u32 write_compressed(u32 listed) {
    share_states(counts, kMaxCodeBits + 1, kWeightsLog, shares);
    encoder.build(shares);
    BitWriter writer(write_shares(shares, bytes + 1));
    // Two states take turns; `state` is the one that owns the next weight down.
    u32 state = encoder.start(weights[listed - 1]), other = encoder.start(weights[listed - 2]);
    for (u32 i = listed - 2; i--;) {
      const u32 pushed = encoder.push(state, weights[i], writer);
      state = other;
      other = pushed;
      writer.flush();
    }
    writer.add(state, kWeightsLog);
    writer.add(other, kWeightsLog);
    const u32 size = u32(writer.finish_with_mark() - bytes);
    bytes[0] = u8(size - 1);
    return size;
  }
};

GPUARR_SHARED u32 description_size(u8 first_byte) {
  return 1 + (first_byte < 128 ? first_byte : divide_up(first_byte - 127u, 2u));
}

struct DescriptionReader {
  FseShares shares;
  FseDecoder decoder;

  // Sets lengths[256] from description_size(data[0]) bytes. True only for a complete code.
  GPUARR_SHARED bool read(const u8* data, u8* lengths) {
    u8* weights = lengths;
    const u32 listed = data[0] < 128 ? read_compressed(data + 1, data[0], weights)
                                     : read_plain(data + 1, data[0] - 127u, weights);
    u32 filled = 0;
    for (u32 symbol = 0; symbol < listed; symbol++) filled += (1u << weights[symbol]) >> 1;
    if (!filled || filled >> kMaxCodeBits) return false;
    const u32 depth = top_bit(filled) + 1, rest = (1u << depth) - filled;
    if (rest & (rest - 1)) return false;
    weights[listed] = u8(top_bit(rest) + 1);
    for (u32 symbol = 0; symbol < 256; symbol++) {
      lengths[symbol] = u8(symbol <= listed && weights[symbol] ? depth + 1 - weights[symbol] : 0);
    }
    return true;
  }

 private:
  GPUARR_SHARED u32 read_plain(const u8* data, u32 listed, u8* weights) {
    for (u32 i = 0; i < listed; i++) weights[i] = i % 2 ? data[i / 2] & 15 : data[i / 2] >> 4;
    return listed;
  }

  GPUARR_SHARED u32 read_compressed(const u8* data, u32 size, u8* weights) {
    const u32 header = read_shares(data, size, kMaxCodeBits + 1, kWeightsLog, shares);
    if (!header) return 0;
    decoder.build(shares);
    BackwardReader reader(data + header, size - header);
    u32 state = reader.read(decoder.log);
    u32 other = reader.read(decoder.log);
    if (reader.remaining < 0) return 0;
    for (u32 listed = 0; listed < 254;) {
      weights[listed++] = decoder.states[state].symbol;
      const u32 advanced = decoder.advance(state, reader);
      if (reader.remaining < 0) {
        weights[listed++] = decoder.states[other].symbol;
        return listed;
      }
      state = other;
      other = advanced;
    }
    return 0;
  }
};

}  // namespace gpuarr

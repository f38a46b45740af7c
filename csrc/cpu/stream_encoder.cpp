#include "stream_encoder.h"

#include <algorithm>

#include "kernels.h"

namespace gpuarr {
namespace {

// The keys arrive in symbol order, so three stable passes over the 18-bit counts sort them.
void sort_keys(u32* keys, u32 used) {
  if (used < 32) return std::sort(keys, keys + used);
  u32 spare[256];
  u32 *from = keys, *to = spare;
  const u32 largest = *std::max_element(keys, keys + used);
  for (u32 shift = 8; largest >> shift; shift += 6) {
    u16 starts[65] = {};
    for (u32 i = 0; i < used; i++) starts[(from[i] >> shift & 63) + 1]++;
    for (u32 digit = 1; digit < 64; digit++) starts[digit] = u16(starts[digit] + starts[digit - 1]);
    for (u32 i = 0; i < used; i++) to[starts[from[i] >> shift & 63]++] = from[i];
    std::swap(from, to);
  }
  if (from != keys) std::copy_n(from, used, keys);
}

}  // namespace

u8* write_raw_stream(const u8* data, u32 size, u8* out) {
  store_le<4>(out, size);
  std::memcpy(out + kSizeFieldBytes, data, size);
  return out + kSizeFieldBytes + size;
}

void StreamEncoder::prepare_huffman(const Histogram& literals) {
  description_bytes_ = 0;
  u32 keys[257], tree[256], used = 0;
  for (u32 symbol = 0; symbol < 256; symbol++) {
    keys[used] = huffman_key(literals[symbol], symbol);
    used += literals[symbol] != 0;
  }
  if (used < 2) return;
  sort_keys(keys, used);
  u8 lengths[256];
  huffman_lengths(keys, used, tree, lengths);
  u64 coded_bits = 0, raw_bits = 0;
  for (u32 symbol = 0; symbol < 256; symbol++) {
    coded_bits += literals[symbol] * lengths[symbol];
    raw_bits += literals[symbol] * 8;
  }
  if (!worth_coding(coded_bits, raw_bits)) return;
  u16 codes[256];
  huffman_codes(lengths, codes);
  for (u32 symbol = 0; symbol < 256; symbol++) {
    const u32 length = lengths[symbol];
    codes_[symbol] = length ? u64(codes[symbol]) << (64 - length) | length : kNoCode;
  }
  description_bytes_ = description_.write(lengths);
}

void StreamEncoder::prepare(const Histogram& literals, const CodedRun* runs, u32 run_count,
                            u32 streams) {
  prepare_huffman(literals);
  prepare_runs(runs, run_count, streams);
}

void StreamEncoder::prepare_runs(const CodedRun* runs, u32 run_count, u32 streams) {
  if (!run_count) return;
  u32 literal_counts[kLiteralCodes] = {}, repeat_counts[kRepeatCodes] = {};
  for (u32 i = 0; i < run_count; i++) {
    literal_counts[runs[i].literals.code]++;
    repeat_counts[runs[i].repeats.code]++;
  }
  run_tables_.build(literal_counts, repeat_counts, run_count / streams);
}

u8* StreamEncoder::write_literals(const u8* literals, u32 count, u8* out) const {
  if (description_bytes_ && count >= kMinHuffmanLiterals) {
    u8* const coded = out + kHuffmanHeaderBytes;
    std::memcpy(coded, description_.bytes, description_bytes_);
    u8* const jump_table = coded + description_bytes_;
    u8* at = jump_table + kJumpTableBytes;
    for (u32 quarter = 0; quarter < 4; quarter++) {
      const u32 first = quarter_start(count, quarter), last = quarter_start(count, quarter + 1);
      u8* const end = kernels().huffman_encode(literals + first, last - first, codes_, at);
      if (!end) return nullptr;
      if (quarter < 3) store_le<2>(jump_table + 2 * quarter, u64(end - at));
      at = end;
    }
    write_huffman_header(count, u32(at - coded), out);
    if (u32(at - out) < kRawLiteralsHeaderBytes + count) return at;
  }
  write_raw_literals_header(count, out);
  std::memcpy(out + kRawLiteralsHeaderBytes, literals, count);
  return out + kRawLiteralsHeaderBytes + count;
}

u8* StreamEncoder::write(const ScannedStream& stream, u8* out) const {
  if (description_bytes_ || stream.run_count) {
    u8* const block = out + kSizeFieldBytes + kFrameHeaderBytes;
    u8* end = write_literals(stream.literals, stream.literal_count, block);
    if (!end) return nullptr;
    end = write_runs(run_tables_, stream.runs, stream.run_count, end);
    write_frame_header(u32(end - block), out);
    if (worth_coding(u64(end - out) - kSizeFieldBytes, stream.size)) return end;
  }
  return write_raw_stream(stream.data, stream.size, out);
}

// Counting every byte would take as long as coding them. Null if the sample missed a symbol.
u8* StreamEncoder::write_from_sample(const ScannedStream& stream, u8* out) {
  Histogram counts = sample_bytes(stream.data, stream.size);
  if (!worth_coding(huffman_cost(counts) + 256 * kSampleBiasCost,
                    u64(kHistogramSampleBytes) * 8 * kBit)) {
    return write_raw_stream(stream.data, stream.size, out);
  }
  if (sampling_credit_ <= 0) return nullptr;
  add_likely_symbols(counts);
  prepare(counts, nullptr, 0, 1);
  u8* const end = description_bytes_ ? write(stream, out) : nullptr;
  sampling_credit_ += end ? 1 : -kMissPenalty;
  return end;
}

u8* StreamEncoder::write_plane(const u8* data, u32 size, u8* out) {
  if (is_constant(data, size)) return write_constant_stream(*data, out);
  const Probe probe = probe_stream(data, size);
  if (probe.noise) return write_raw_stream(data, size, out);

  ScannedStream stream = {data, size, data, size, plane_runs_, 0};
  Histogram counts = {};
  if (probe.runs) {
    const RunScan scan = scan_runs(data, size, plane_literals_, plane_runs_, &counts);
    const ScannedStream with_runs = {
        data, size, plane_literals_, scan.literal_count, plane_runs_, scan.run_count};
    if (scan.literal_count <
        kMinHuffmanLiterals) {  // as bytedelta makes of a nearly constant plane
      description_bytes_ = 0;
      prepare_runs(plane_runs_, scan.run_count, 1);
      return write(with_runs, out);
    }
    const Histogram literals = count_bytes(plane_literals_, scan.literal_count);
    for (u32 symbol = 0; symbol < 256; symbol++) counts[symbol] += literals[symbol];
    if (huffman_cost(literals) + u64(scan.run_count) * kRunCost < huffman_cost(counts)) {
      stream = with_runs;
      counts = literals;
    }
  } else {
    if (size >= 3 * kHistogramSampleBytes) {
      if (u8* const end = write_from_sample(stream, out)) return end;
    }
    counts = count_bytes(data, size);
  }
  prepare(counts, plane_runs_, stream.run_count, 1);
  return write(stream, out);
}

}  // namespace gpuarr

#include "stream_encoder.h"

#include <algorithm>

#include "kernels.h"

namespace gpuarr {

u8* write_raw_stream(const u8* data, u32 size, u8* out) {
  store_le<4>(out, size);
  std::memcpy(out + kSizeFieldBytes, data, size);
  return out + kSizeFieldBytes + size;
}

void StreamEncoder::start_chunk() {
  sampling_credit_ = kFirstCredit;
  ahead_ = {};
  for (HuffmanCode& code : codes_) code.forget();
}

void StreamEncoder::prepare(const Histogram& literals, const CodedRun* runs, u32 run_count,
                            u32 streams) {
  code_->build(literals);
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

u8* StreamEncoder::write_literals(const u8* literals, u32 count, u8* out) {
  if (code_->exists() && count >= kMinHuffmanLiterals) {
    u8* const coded = out + kHuffmanHeaderBytes;
    u8* const jump_table = code_->describe(coded);
    const u64* const pairs = pairs_.of(*code_, count);
    u8* at = jump_table + kJumpTableBytes;
    for (u32 quarter = 0; quarter < 4; quarter++) {
      const u32 first = quarter_start(count, quarter), last = quarter_start(count, quarter + 1);
      u8* const end = kernels().huffman_encode(literals + first, last - first, code_->codes(),
                                               pairs, ahead_, at);
      if (!end) return nullptr;
      if (quarter < 3) store_le<2>(jump_table + 2 * quarter, u64(end - at));
      at = end;
    }
    ahead_ = {};
    write_huffman_header(count, u32(at - coded), out);
    if (u32(at - out) < kRawLiteralsHeaderBytes + count) return at;
  }
  write_raw_literals_header(count, out);
  std::memcpy(out + kRawLiteralsHeaderBytes, literals, count);
  return out + kRawLiteralsHeaderBytes + count;
}

u8* StreamEncoder::write(const ScannedStream& stream, u8* out) {
  if (code_->exists() || stream.run_count || stream.copies) {
    u8* const block = out + kSizeFieldBytes + kFrameHeaderBytes;
    u8* end = write_literals(stream.literals, stream.literal_count, block);
    if (!end) return nullptr;
    end = stream.copies ? stream.copies->write(end)
                        : write_runs(run_tables_, stream.runs, stream.run_count, end);
    write_frame_header(u32(end - block), out);
    if (worth_coding(u64(end - out) - kSizeFieldBytes, stream.size)) return end;
  }
  return write_raw_stream(stream.data, stream.size, out);
}

// Counting every byte would take as long as coding them. Null if the sample missed a symbol.
u8* StreamEncoder::write_from_sample(const ScannedStream& stream, u8* out) {
  Histogram counts = sample_bytes(stream.literals, stream.literal_count);
  const u64 cost = huffman_cost(counts);
  if (!worth_coding(cost + 256 * kSampleBiasCost, u64(kHistogramSampleBytes) * 8 * kBit)) {
    code_->forget();
    return write(stream, out);
  }
  if (sampling_credit_ <= 0) return nullptr;
  if (!code_->suits(counts, cost, true)) {
    add_likely_symbols(counts);
    code_->build(counts);
  }
  u8* const end = code_->exists() ? write(stream, out) : nullptr;
  sampling_credit_ += end ? 1 : -kMissPenalty;
  return end;
}

u8* StreamEncoder::write_without_runs(const ScannedStream& stream, u8* out) {
  if (stream.literal_count >= 3 * kHistogramSampleBytes) {
    if (u8* const end = write_from_sample(stream, out)) return end;
  }
  const Histogram counts = count_bytes(stream.literals, stream.literal_count);
  if (!code_->suits(counts, huffman_cost(counts), false)) code_->build(counts);
  return write(stream, out);
}

u8* StreamEncoder::write_plane(u32 plane, const u8* data, u32 size, u8* out) {
  code_ = codes_ + plane;
  if (is_constant(data, size)) return write_constant_stream(*data, out);
  const Probe probe = probe_stream(data, size);
  if (probe.noise) return write_raw_stream(data, size, out);
  ScannedStream stream = {data, size, data, size, plane_runs_, 0};
  if (!probe.runs) return write_without_runs(stream, out);

  Histogram counts = {};
  const RunScan scan = scan_runs(data, size, plane_literals_, plane_runs_, &counts);
  const ScannedStream with_runs = {data,        size,          plane_literals_, scan.literal_count,
                                   plane_runs_, scan.run_count};
  if (scan.literal_count < kMinHuffmanLiterals) {  // as bytedelta makes of a nearly constant plane
    code_->forget();
    prepare_runs(plane_runs_, scan.run_count, 1);
    return write(with_runs, out);
  }
  const Histogram literals = count_bytes(plane_literals_, scan.literal_count);
  for (u32 symbol = 0; symbol < 256; symbol++) counts[symbol] += literals[symbol];
  if (huffman_cost(literals) + u64(scan.run_count) * kRunCost < huffman_cost(counts)) {
    stream = with_runs;
    counts = literals;
  }
  if (!code_->suits(counts, huffman_cost(counts), false)) code_->build(counts);
  prepare_runs(plane_runs_, stream.run_count, 1);
  return write(stream, out);
}

u8* StreamEncoder::write_plane(u32 plane, const u8* data, u32 size, const CopyEncoder& copies,
                               u8* out) {
  code_ = codes_ + plane;
  if (is_constant(data, size)) return write_constant_stream(*data, out);
  const u32 count = copies.take_literals(data, size, plane_literals_);
  const ScannedStream stream = {data, size, plane_literals_, count, nullptr, 0, &copies};
  const Probe probe = probe_stream(plane_literals_, count);
  if (probe.noise) code_->forget();
  u8* const end = probe.noise ? write(stream, out) : write_without_runs(stream, out);
  if (!probe.runs || !probe_stream(data, size).runs) return end;
  // A stream has copies or runs, and either may do better.
  u8* const other_end = write_plane(plane, data, size, other_form_);
  return other_end - other_form_ < end - out ? std::copy(other_form_, other_end, out) : end;
}

}  // namespace gpuarr

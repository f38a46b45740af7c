// Writes streams in gpuarr's subset of zstd.
#pragma once

#include "../format/chunk.h"
#include "copies.h"
#include "huffman_code.h"

namespace gpuarr {

// A stream may be tried at up to this much more than its raw size before it is stored raw.
constexpr u32 kEncoderSlack = kMaxStreamBytes / 2 + 1024;

u8* write_raw_stream(const u8* data, u32 size, u8* out);

struct ScannedStream {
  const u8* data;
  u32 size;
  const u8* literals;
  u32 literal_count;
  const CodedRun* runs;
  u32 run_count;
  const CopyEncoder* copies = nullptr;  // in the place of runs
};

class StreamEncoder {
 public:
  // Builds the tables for `streams` streams that together have these literals and runs.
  void prepare(const Histogram& literals, const CodedRun* runs, u32 run_count, u32 streams);
  // Null if a literal has no code, which tables from a sample allow.
  u8* write(const ScannedStream& stream, u8* out);

  // One stream, in whichever form is smallest. It repeats the code of the same plane in the block
  // before where that is about as good, which spares both sides building one.
  u8* write_plane(u32 plane, const u8* data, u32 size, u8* out);
  // The same, for a plane of a block that has copies.
  u8* write_plane(u32 plane, const u8* data, u32 size, const CopyEncoder& copies, u8* out);
  // Forgets the planes so far, so that a chunk's bytes depend on that chunk alone.
  void start_chunk();
  void fetch_meanwhile(Lookahead ahead) { ahead_ = ahead; }

 private:
  // A sample that misses a symbol wastes as much time as several good ones save.
  static constexpr int kMissPenalty = 3, kFirstCredit = 2 * kMissPenalty;

  u8* write_without_runs(const ScannedStream& stream, u8* out);
  u8* write_from_sample(const ScannedStream& stream, u8* out);
  void prepare_runs(const CodedRun* runs, u32 run_count, u32 streams);
  u8* write_literals(const u8* literals, u32 count, u8* out);

  int sampling_credit_ = kFirstCredit;
  HuffmanCode codes_[kMaxPlanes];
  HuffmanCode* code_ = codes_;
  PairTable pairs_;
  Lookahead ahead_;
  RunTables run_tables_;
  u8 plane_literals_[kMaxStreamBytes + kLiteralSlack];
  CodedRun plane_runs_[kMaxRuns];
  u8 other_form_[kMaxStreamBytes + kEncoderSlack];
};

}  // namespace gpuarr

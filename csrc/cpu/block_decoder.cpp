#include "block_decoder.h"

#include <array>

#include "kernels.h"

namespace gpuarr {
namespace {

template <u32 Codes>
constexpr std::array<CodeRange, Codes> tabulate(CodeRange (*range)(u32)) {
  std::array<CodeRange, Codes> table = {};
  for (u32 code = 0; code < Codes; code++) table[code] = range(code);
  return table;
}
constexpr auto kLiteralRanges = tabulate<kLiteralCodes>(literals_range);
constexpr auto kRepeatRanges = tabulate<kRepeatCodes>(repeats_range);

// Interleaves literals and repeats, within both buffers.
struct RunExpander {
  static constexpr u32 kStep = 32;  // short pieces move as one fixed, overlong copy
  const u8 *literals, *literals_end;
  u8 *out, *out_end;
  bool zeroed;

  bool expand(Run run) {
    const size_t literals_left = size_t(literals_end - literals), room = size_t(out_end - out);
    if (!run.literals || run.literals > literals_left || run.literals + run.repeats > room)
      return false;
    const bool roomy = room >= run.literals + kStep;
    const bool overlong = run.literals <= kStep && literals_left >= kStep && roomy;
    if (overlong) {
      std::memcpy(out, literals, kStep);
    } else {
      std::memcpy(out, literals, run.literals);
    }
    literals += run.literals;
    out += run.literals;
    const u8 value = literals[-1];
    // This also wipes the overlong copy. What it spills past a short run is overwritten or, in
    // zeroed memory, wiped by the same step after the next literals.
    if (roomy) std::memset(out, value, kStep);
    if (!roomy || (run.repeats > kStep && (value || !zeroed))) std::memset(out, value, run.repeats);
    out += run.repeats;
    return true;
  }

  bool finish() {
    if (literals_end - literals != out_end - out) return false;
    std::memcpy(out, literals, size_t(out_end - out));
    return true;
  }
};

// One word holds all the bits of a run. The frame's header keeps that word within the buffer.
bool expand_runs(const RunDecoders& tables, const u8* bits, u32 size, u32 count,
                 RunExpander expander) {
  BackwardReader reader(bits, size);
  u32 literal_state = reader.read(tables.literals.log);
  u32 repeat_state = reader.read(tables.repeats.log);
  for (i32 left = reader.remaining; left >= 0;) {
    u64 window = load_le<8>(bits + divide_up(u32(left), 8u) - 8) << (-left & 7);
    const auto take = [&](u32 many) {
      const u32 value = u32(window >> 1 >> (63 - many));
      window <<= many;
      left -= i32(many);
      return value;
    };
    const FseDecoder::State literal = tables.literals.states[literal_state];
    const FseDecoder::State repeat = tables.repeats.states[repeat_state];
    const CodeRange literals = kLiteralRanges[literal.symbol];
    const CodeRange repeats = kRepeatRanges[repeat.symbol];
    Run run;
    run.repeats = repeats.base + take(repeats.bits);
    run.literals = literals.base + take(literals.bits);
    if (!expander.expand(run)) return false;
    if (!--count) return left == 0 && expander.finish();
    literal_state = literal.next_base + take(literal.bits);
    repeat_state = repeat.next_base + take(repeat.bits);
  }
  return false;
}

void fill(u8* out, u8 value, u32 size, bool zeroed) {
  if (value || !zeroed) std::memset(out, value, size);
}

}  // namespace

bool BlockDecoder::Described::starts(const u8* data, u32 available) const {
  return size && size <= available && !std::memcmp(bytes, data, size);
}

void BlockDecoder::Described::remember(const u8* data, u32 described_bytes) {
  size = described_bytes <= sizeof bytes ? described_bytes : 0;
  std::memcpy(bytes, data, size);
}

bool BlockDecoder::decode_literals(const u8* data, const Frame& frame, u8* out) {
  auto& [source, lookup] = tables_[frames_++ % kTables];
  const u8* const description = data + frame.literals;
  const u32 described_bytes = description_size(*description);
  if (!source.starts(description, described_bytes)) {
    u8 lengths[256];
    if (!description_.read(description, lengths)) return false;
    kernels().huffman_prepare(lengths, lookup);
    source.remember(description, described_bytes);
  }
  const u8* quarters[5];
  for (u32 q = 0; q < 5; q++) quarters[q] = data + frame.quarters[q];
  return kernels().huffman_decode(lookup, quarters, frame.literal_count, upcoming_, out);
}

bool BlockDecoder::decode_frame(const u8* data, u32 frame_bytes, u8* out, u32 size, bool zeroed,
                                bool may_copy) {
  Frame frame;
  if (!parse_frame(data, frame_bytes, size, frame)) return false;
  u32 run_count = 0;
  const u32 count_bytes = read_run_count(data + frame.runs, frame_bytes - frame.runs, run_count);
  if (!count_bytes) return false;
  if (!run_count)
    return frame.huffman && frame.literal_count == size && decode_literals(data, frame, out);

  if (frame.huffman && !decode_literals(data, frame, literals_)) return false;
  const u8* const literals = frame.huffman ? literals_ : data + frame.literals;
  const u8* const tables = data + frame.runs + count_bytes;
  const u32 available = frame_bytes - frame.runs - count_bytes;
  u32 table_bytes = runs_source_.size;
  if (!runs_source_.starts(tables, available)) {
    table_bytes = run_tables_.read(tables, available);
    runs_source_.remember(tables, table_bytes);
    if (!table_bytes) {
      return may_copy && copies_.expand(data + frame.runs, frame_bytes - frame.runs, literals,
                                        frame.literal_count, out, size);
    }
  }
  return expand_runs(run_tables_, tables + table_bytes, available - table_bytes, run_count,
                     {literals, literals + frame.literal_count, out, out + size, zeroed});
}

bool BlockDecoder::decode(const Coding& coding, const u8* stored, u32 stored_bytes, u8* out,
                          u32 size, bool zeroed, const Upcoming& destination) {
  const u32 streams = coding.streams(), count = size / streams;
  const bool filtered = coding.has_planes() && (streams > 1 || coding.delta);
  if (filtered && size > kMaxStreamBytes) return false;
  const u8* planes[kMaxPlanes];
  frames_ = 0;
  upcoming_ = destination;
  if (filtered && !destination.at) {
    constexpr i64 kRow = Upcoming::kRoundBytes;
    upcoming_ = {reinterpret_cast<uintptr_t>(out), kRow, divide_up(i64(size), kRow), kRow, 1};
  }
  for (u32 plane = 0; plane < streams; plane++) {
    const Stream stream = parse_stream(stored, stored_bytes, count);
    const u8* const body = stored + kSizeFieldBytes;
    u8* const target = filtered ? planes_ + plane * count : out;
    planes[plane] = target;
    switch (stream.kind) {
      case StreamKind::invalid: return false;
      case StreamKind::constant: fill(target, stream.value, count, zeroed && !filtered); break;
      case StreamKind::raw:
        planes[plane] = body;
        if (!filtered) std::memcpy(out, body, count);
        break;
      case StreamKind::frame:
        if (!decode_frame(body, stream.stored_bytes - kSizeFieldBytes, target, count,
                          zeroed && !filtered, coding.recipe == Recipe::general)) {
          return false;
        }
    }
    stored += stream.stored_bytes;
    stored_bytes -= stream.stored_bytes;
  }
  if (filtered) kernels().unshuffle(planes, count, streams, coding.delta, out);
  return !stored_bytes;
}

}  // namespace gpuarr

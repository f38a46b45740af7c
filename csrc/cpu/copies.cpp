#include "copies.h"

#include <algorithm>
#include <cstring>

namespace gpuarr {
namespace {

// Every 8th element is listed and every 7th looked up. The two meet within any 56 elements.
constexpr u32 kListStep = 8, kLookStep = 7;
constexpr u32 kKeyBytes = 32;
// A slot holds a place, below some more bits of its key's hash.
constexpr u32 kPlaceMask = kMaxStreamBytes - 1;
// zstd's first three offset values mean "a recent distance again".
constexpr u32 kDistanceBias = 3;

u64 hash_key(const u8* at) {
  const auto turned = [&](u32 word) {
    const u64 value = load_le<8>(at + 8 * word);
    return value << 13 * word | value >> (64 - 13 * word);
  };
  const u64 mixed = (load_le<8>(at) + turned(1)) * 0xD6E8FEB86659FD93 + turned(2) + turned(3);
  return (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15;
}

u32 equal_after(const u8* a, const u8* b, u32 limit) {
  u32 same = 0;
  while (same + 8 <= limit && load_le<8>(a + same) == load_le<8>(b + same)) same += 8;
  while (same < limit && a[same] == b[same]) same++;
  return same;
}

u32 equal_before(const u8* a, const u8* b, u32 limit) {
  u32 same = 0;
  while (same + 8 <= limit && load_le<8>(a - same - 8) == load_le<8>(b - same - 8)) same += 8;
  while (same < limit && *(a - same - 1) == *(b - same - 1)) same++;
  return same;
}

u32 distance_code(u32 distance) { return top_bit(distance + kDistanceBias); }

// In the order of their tables.
enum Field : u32 { kLiterals, kDistance, kLength, kFields };
constexpr u32 kCodes[kFields] = {kLiteralCodes, kDistanceCodes, kRepeatCodes};

// Where a copy overlaps its source, each step doubles what the next can take.
void repeat(u8* out, u32 distance, u32 length) {
  const u8* const source = out - distance;
  for (const u8* const end = out + length; out != end;) {
    const size_t step = size_t(std::min(end - out, out - source));
    std::memcpy(out, source, step);
    out += step;
  }
}

}  // namespace

u32 CopyEncoder::find(const u8* block, u32 count, const Coding& coding) {
  const u32 element_bytes = coding.element_bytes;
  count_ = 0;
  if (count < 2 * kMinCopy) return kWholeShare;
  const u32 last = count - kMinCopy;
  static_assert(kKeyBytes <= kMinCopy);
  const u32 slot_bits = smaller(top_bit(count / kListStep) + 2, top_bit(kMostSlots));
  const auto slot = [&](u64 hash) -> u32& { return slots_[hash >> (64 - slot_bits)]; };
  const auto tag = [](u64 hash) { return u32(hash >> 16) & ~kPlaceMask; };
  std::fill_n(slots_, 1u << slot_bits, kPlaceMask);
  for (u32 at = last / kListStep * kListStep + kListStep; at;) {  // backwards, so the first stays
    const u64 hash = hash_key(block + (at -= kListStep) * element_bytes);
    slot(hash) = tag(hash) | at;
  }

  u32 done = 0, covered = 0, flat = 0;
  for (u32 at = kLookStep; at <= last; at += kLookStep) {
    const u8* const here = block + at * element_bytes;
    const u64 hash = hash_key(here);
    u32 from = slot(hash) ^ tag(hash);
    if (from >= at) continue;
    const bool is_flat = !std::memcmp(here - element_bytes, here, kKeyBytes);
    if (is_flat) from = at - 1;
    const u8* const source = block + from * element_bytes;
    const u32 after = equal_after(here, source, (count - at) * element_bytes) / element_bytes;
    const u32 before =
        equal_before(here, source, smaller(at - done, from) * element_bytes) / element_bytes;
    // A difference repeats only if the element before it does too.
    const u32 start = at - before + coding.delta, end = at + after;
    if (end < start + kMinCopy) continue;
    copies_[count_++] = {start - done, end - start, at - from};
    (is_flat ? flat : covered) += end - start;
    done = end;
    at = end - 1;
  }
  return kWholeShare - covered * kWholeShare / (count - flat);
}

void CopyEncoder::prepare() {
  u32 counts[kFields][kMaxFseSymbols] = {};
  for (const Copy* copy = copies_; copy != copies_ + count_; copy++) {
    counts[kLiterals][literals_code(copy->literals)]++;
    counts[kDistance][distance_code(copy->distance)]++;
    counts[kLength][repeats_code(copy->length)]++;
  }
  u8* const modes = write_run_count(count_, section_);
  u8* at = modes + 1;
  *modes = 0;
  FseShares shares;
  FseEncoder tables[kFields];
  for (u32 field = 0; field < kFields; field++) {
    const u32 mode =
        describe_table(counts[field], kCodes[field], count_, shares, tables[field], at);
    *modes |= u8(mode << (6 - 2 * field));
  }

  BitWriter writer(at);
  u32 states[kFields] = {};
  for (u32 i = count_; i--;) {
    const Copy copy = copies_[i];
    const CodedCount literals = code_literals(copy.literals), length = code_repeats(copy.length);
    const u32 codes[kFields] = {literals.code, distance_code(copy.distance), length.code};
    for (const Field field : {kDistance, kLength, kLiterals}) {
      states[field] = i + 1 == count_ ? tables[field].start(codes[field])
                                      : tables[field].push(states[field], codes[field], writer);
    }
    writer.flush();
    writer.add(literals.extra, literals.extra_bits);
    writer.add(length.extra, length.extra_bits);
    writer.add(copy.distance + kDistanceBias, codes[kDistance]);
    writer.flush();
  }
  for (const Field field : {kLength, kDistance, kLiterals})
    writer.add(states[field], tables[field].log);
  section_bytes_ = u32(writer.finish_with_mark() - section_);
}

u32 CopyEncoder::take_literals(const u8* plane, u32 count, u8* literals) const {
  const u8* const end = plane + count;
  u8* at = literals;
  for (const Copy* copy = copies_; copy != copies_ + count_; copy++) {
    at = std::copy_n(plane, copy->literals, at);
    plane += copy->literals + copy->length;
  }
  return u32(std::copy(plane, end, at) - literals);
}

u8* CopyEncoder::write(u8* out) const { return std::copy_n(section_, section_bytes_, out); }

bool CopyDecoder::read(const u8* section, u32 section_bytes) {
  source_.clear();
  u32 count = 0, used = read_run_count(section, section_bytes, count);
  if (!used || used == section_bytes) return false;
  const u32 modes = section[used++];
  if (modes & 3) return false;
  FseShares shares;
  FseDecoder tables[kFields];
  for (u32 field = 0; field < kFields; field++) {
    if (used >= section_bytes) return false;
    const u32 bytes = read_table(modes >> (6 - 2 * field) & 3, section + used, section_bytes - used,
                                 kCodes[field], shares, tables[field]);
    if (!bytes) return false;
    used += bytes;
  }
  BackwardReader reader(section + used, section_bytes - used);
  u32 states[kFields];
  for (u32 field = 0; field < kFields; field++) states[field] = reader.read(tables[field].log);

  const auto code = [&](Field field) { return tables[field].states[states[field]].symbol; };
  const auto value = [&](CodeRange range) { return range.base + reader.read(range.bits); };
  copies_.resize(count);
  for (Copy& copy : copies_) {
    const u32 biased = value({1u << code(kDistance), code(kDistance)});
    if (biased <= kDistanceBias) return false;
    copy.distance = biased - kDistanceBias;
    copy.length = value(repeats_range(code(kLength)));
    copy.literals = value(literals_range(code(kLiterals)));
    if (&copy == &copies_.back()) break;
    for (const Field field : {kLiterals, kLength, kDistance})
      states[field] = tables[field].advance(states[field], reader);
  }
  if (reader.remaining) return false;
  source_.assign(section, section + section_bytes);
  return true;
}

bool CopyDecoder::expand(const u8* section, u32 section_bytes, const u8* literals,
                         u32 literal_count, u8* out, u32 size) {
  const bool is_known =
      section_bytes && std::equal(section, section + section_bytes, source_.begin(), source_.end());
  if (!is_known && !read(section, section_bytes)) return false;
  u32 done = 0;
  for (const auto [taken, length, distance] : copies_) {
    if (taken > literal_count || taken + length > size - done || distance > done + taken)
      return false;
    std::memcpy(out + done, literals, taken);
    repeat(out + done + taken, distance, length);
    literals += taken, literal_count -= taken, done += taken + length;
  }
  if (literal_count != size - done) return false;
  std::memcpy(out + done, literals, literal_count);
  return true;
}

}  // namespace gpuarr

// Bindings for turning values into stored chunks.
#include <algorithm>
#include <deque>

#include "../cpu/batch_encoder.h"
#include "../cpu/chunk_encoder.h"
#include "../cpu/sparse_band.h"
#include "support.h"

namespace gpuarr {
namespace {

u32 checked_filled(const ChunkLayout& layout, size_t size) {
  require(size && size <= layout.chunk_bytes() && size % layout.pixel_bytes == 0,
          "the data does not fit the chunk");
  return u32(size);
}

void require_capacity(const ChunkLayout& layout, const Bytes& out) {
  require(out.size() >= encode_capacity(layout), "the output buffer is too small");
}

Rounding checked_rounding(const std::vector<u32>& fields) {
  const Rounding how = {fields.at(0), fields.at(1), fields.at(2), fields.at(3), fields.at(4)};
  require(how.item_bytes == 2 || how.item_bytes == 4 || how.item_bytes == 8, "unknown float size");
  // Dropping two bits more than the mantissa leaves zero, which only a step may do.
  require(how.mantissa_bits < 8 * how.item_bytes - 2 && how.dropped &&
              how.dropped <= how.mantissa_bits + (how.step ? 2 : 0),
          "bad bit counts");
  return how;
}

void make_framing(Framing* self, nb::bytes header, nb::bytes footer, bool fletcher) {
  require(!header.size() || header.size() >= Framing::kChunksSizeField + 8, "a short header");
  new (self) Framing{{header.c_str(), header.size()}, {footer.c_str(), footer.size()}, fletcher};
}

void wrap_chunks(const Framing& framing, nb::handle target, const std::vector<size_t>& edges) {
  const Bytes out(target, PyBUF_WRITABLE);
  const ReleasedGil released;
  for (size_t i = 1; i < edges.size(); i++) {
    require(edges[i] <= out.size() && edges[i] >= edges[i - 1] &&
                edges[i] - edges[i - 1] >= framing.room(),
            "a chunk lies outside the buffer");
    framing.wrap(out.data() + edges[i - 1], edges[i] - edges[i - 1] - framing.room());
  }
}

void make_encoding(Encoding* self, const ChunkLayout& layout, const std::vector<i64>& chunk_shape,
                   Method method, const std::vector<u32>& rounding, const Framing& framing,
                   size_t capacity, u32 thinning) {
  u64 size = layout.item_bytes;
  for (const i64 extent : chunk_shape) {
    require(extent > 0 && u64(extent) <= layout.chunk_bytes() / size, "the chunk is too large");
    size *= u64(extent);
  }
  require(size == layout.chunk_bytes() && !chunk_shape.empty(), "the chunk's sizes differ");
  require(method == Method::outside || capacity >= encode_capacity(layout), "too little capacity");
  Rounding bits = {};
  if (!rounding.empty()) {
    bits = checked_rounding(rounding);
    require(layout.item_bytes % bits.item_bytes == 0, "an item is no whole number of floats");
  }
  new (self) Encoding{layout,
                      chunk_shape,
                      method,
                      bits,
                      framing,
                      capacity,
                      std::clamp(thinning, 1u, kMostThinning)};
}

Stack checked_stack(const nb::tuple& fields, const Bytes& values) {
  const Encoding& encoding = nb::cast<const Encoding&>(fields[0]);
  Stack stack = {&encoding,
                 nb::cast<u32>(fields[1]),
                 nb::cast<u64>(fields[2]),
                 nb::cast<u64>(fields[3]),
                 nb::cast<size_t>(fields[4]),
                 values.data(),
                 {}};
  const size_t rank = encoding.chunk_shape.size();
  require(size_t(values->ndim) == rank && stack.axis < rank &&
              values->itemsize == encoding.layout.item_bytes,
          "the values are of another kind than the chunks");
  for (size_t axis = 0; axis < rank; axis++) {
    const i64 length = values->shape[axis];
    require(length > 0, "the values are no stack of chunks");
    stack.axes.push_back({length, values->strides[axis], 0});
  }
  const ChunkLayout& layout = encoding.layout;
  require(layout.pixel_bytes == layout.item_bytes ||
              stack.axes.back().length * layout.item_bytes == layout.pixel_bytes,
          "the values are no whole pixels");
  return stack;
}

OutsideEncoder calling(nb::handle encode_outside, const Stack* stacks,
                       const ReleasedGil& released) {
  return [=, &released](const OutsideJob& job) {
    const size_t capacity = stacks[job.stack].encoding->capacity;
    const size_t size = released.with_gil([&] {
      return call_back<size_t>(encode_outside, job.stack, job.index,
                               job.choice ? nb::cast(*job.choice, nb::rv_policy::copy) : nb::none(),
                               view_of(job.data, job.size, PyBUF_READ),
                               view_of(job.out, capacity, PyBUF_WRITE));
    });
    require(size <= capacity && (size || job.choice), "an encoded chunk has an impossible size");
    return size;
  };
}

std::vector<size_t> encode_stacks(const std::vector<nb::tuple>& listed, nb::handle spare,
                                  nb::handle target, nb::handle encode_outside) {
  const Bytes scratch(spare, PyBUF_WRITABLE), out(target, PyBUF_WRITABLE);
  std::deque<Bytes> values;
  std::vector<Stack> stacks;
  size_t needed = 0;
  for (const nb::tuple& fields : listed) {
    stacks.push_back(checked_stack(fields, values.emplace_back(fields[5], PyBUF_STRIDES)));
    const Encoding& encoding = *stacks.back().encoding;
    needed += stacks.back().count() * (encoding.capacity + encoding.framing.room());
  }
  require(needed <= out.size(), "the output buffer is too small");
  const ReleasedGil released;
  return encode_batch(stacks, scratch.data(), scratch.size(), out.data(),
                      calling(encode_outside, stacks.data(), released));
}

std::vector<size_t> encode_sparse_stack(const nb::tuple& fields, nb::handle spare,
                                        nb::handle target, nb::handle encode_outside) {
  const Bytes workspace(spare, PyBUF_WRITABLE), out(target, PyBUF_WRITABLE);
  const Bytes values(fields[5], PyBUF_STRIDES);
  const Stack stack = checked_stack(fields, values);
  const ChunkLayout& layout = stack.encoding->layout;
  const CopyAxis& down = stack.axes[stack.axis];  // NumPy gives a length of one any stride
  require(SparseBand::takes(layout.item_bytes) &&
              i64(stack.count()) == stack.count_along(stack.axis) &&
              (down.length == 1 || down.source_stride == layout.item_bytes),
          "the values do not suit a sparse band");
  require(layout.chunk_bytes() <= workspace.size(), "the workspace is too small");
  const ReleasedGil released;
  return encode_sparse(stack, workspace.data(), workspace.size(), out.data(), out.size(),
                       calling(encode_outside, &stack, released));
}

}  // namespace

void bind_encoding(nb::module_& m) {
  nb::enum_<Method>(m, "Method")
      .value("recipes", Method::recipes)
      .value("raw", Method::raw)
      .value("outside", Method::outside);
  nb::class_<Framing>(m, "Framing")
      .def("__init__", &make_framing)
      .def_prop_ro("headroom", [](const Framing& framing) { return framing.header.size(); })
      .def_prop_ro("room", &Framing::room)
      .def("wrap", &wrap_chunks);
  nb::class_<Encoding>(m, "Encoding")
      .def("__init__", &make_encoding, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("thinning") = 1);
  m.def("encode_batch", &encode_stacks);
  m.def("encode_sparse", &encode_sparse_stack);
  m.def("choose", [](const ChunkLayout& layout, nb::handle source) {
    const Bytes data(source);
    const ReleasedGil released;
    return choose_coding(layout, data.data(), checked_filled(layout, data.size()));
  });
  m.def("encode", [](const ChunkLayout& layout, const Coding& coding, u32 salt, u64 index,
                     nb::handle source, nb::handle target) {
    const Bytes data(source), out(target, PyBUF_WRITABLE);
    require_capacity(layout, out);
    const u32 filled = checked_filled(layout, data.size());
    const ReleasedGil released;
    return encode_chunk(layout, coding, {salt, index}, data.data(), filled, out.data());
  });
  m.def("adopt", [](const ChunkLayout& layout, u32 salt, u64 index, nb::handle source,
                    size_t filled, nb::handle target) {
    const Bytes stock(source), out(target, PyBUF_WRITABLE);
    require_capacity(layout, out);
    const ReleasedGil released;
    return adopt_chunk(layout, {salt, index}, stock.data(), stock.size(),
                       checked_filled(layout, filled), out.data());
  });
  m.def("round_floats", [](nb::handle source, const std::vector<u32>& fields, nb::handle target) {
    const Bytes data(source), out(target, PyBUF_WRITABLE);
    const Rounding how = checked_rounding(fields);
    require(out.size() == data.size() && data.size() % how.item_bytes == 0, "the sizes differ");
    const ReleasedGil released;
    kernels().round_floats(data.data(), data.size(), how, out.data());
  });
}

}  // namespace gpuarr

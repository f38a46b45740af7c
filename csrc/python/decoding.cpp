// Bindings for turning stored chunks into values.
#include <deque>
#include <optional>

#include "../cpu/chunk_reader.h"
#include "../cpu/nonzeros.h"
#include "support.h"

namespace gpuarr {
namespace {

struct Reader {
  Bytes addresses;
  std::optional<Bytes> memory, numbers, salts;
  ChunkTable table;

  Reader(const ChunkLayout& layout, u32 salt, nb::handle stored, nb::handle chunk_addresses,
         bool verify, nb::handle chunk_numbers, nb::handle chunk_salts)
      : addresses(chunk_addresses),
        table{layout,
              salt,
              verify,
              {nullptr, 0, -1},
              addresses.items<i64>(),
              nullptr,
              addresses.size() / sizeof(i64)} {
    if (nb::isinstance<nb::int_>(stored)) {
      table.stored.descriptor = nb::cast<int>(stored);
    } else {
      table.stored.memory = memory.emplace(stored).data();
      table.stored.size = memory->size();
    }
    if (!chunk_numbers.is_none()) {
      table.numbers = numbers.emplace(chunk_numbers).items<i64>();
      require(numbers->size() == addresses.size(), "each chunk listed needs an address");
    }
    if (!chunk_salts.is_none()) {
      table.salts = salts.emplace(chunk_salts).items<u32>();
      require(salts->size() == table.listed * sizeof(u32), "each chunk listed needs a salt");
    }
  }

  Head head(u64 chunk) const {
    const ReleasedGil released;
    return read_head(table, chunk, std::vector<u8>(table.layout.head_bytes()).data());
  }
};

struct Task {
  const ChunkTable& table;
  const Bytes out;
  const bool zeroed;
  std::vector<Range> ranges;
  std::vector<BoxAxis> box;

  explicit Task(const nb::tuple& fields)
      : table(nb::cast<const Reader&>(fields[0]).table),
        out(fields[2], PyBUF_WRITABLE | (nb::isinstance<nb::list>(fields[1]) ? PyBUF_STRIDES : 0)),
        zeroed(nb::cast<bool>(fields[3])) {
    if (nb::isinstance<nb::int_>(fields[1])) {
      ranges.push_back({nb::cast<i64>(fields[1]), i64(out.size()), 0});
    } else if (nb::isinstance<nb::list>(fields[1])) {
      const auto sides = nb::cast<std::vector<std::vector<i64>>>(fields[1]);
      require(out->ndim && size_t(out->ndim) == sides.size() &&
                  out->itemsize == table.layout.item_bytes,
              "the output is of another kind than the box");
      for (size_t axis = 0; axis < sides.size(); axis++) {
        const std::vector<i64>& side = sides[axis];
        box.push_back(
            {side.at(0), out->shape[axis], side.at(1), side.at(2), side.at(3), out->strides[axis]});
      }
    } else {
      const Bytes rows(fields[1]);
      ranges.assign(rows.items<Range>(), rows.items<Range>() + rows.size() / sizeof(Range));
    }
  }
};

StockDecoder calling(nb::handle decode_stock, const ReleasedGil& released) {
  return [=, &released](const u8* chunk, size_t chunk_bytes, u8* decoded, size_t size) {
    return released.with_gil([&] {
      return call_back<bool>(decode_stock, view_of(chunk, chunk_bytes, PyBUF_READ),
                             view_of(decoded, size, PyBUF_WRITE));
    });
  };
}

void decode_batch(const std::vector<nb::tuple>& listed, nb::handle decode_stock) {
  const std::deque<Task> tasks(listed.begin(), listed.end());
  const ReleasedGil released;
  const StockDecoder stock = calling(decode_stock, released);
  for (const Task& task : tasks) {
    if (task.box.empty()) {
      read_ranges(task.table, task.ranges.data(), task.ranges.size(), task.out.data(),
                  task.out.size(), task.zeroed, stock);
    } else {
      read_box(task.table, task.box, task.out.data(), task.zeroed, stock);
    }
  }
}

u64 find_nonzeros(nb::handle source, u32 item_bytes, nb::handle found_values,
                  nb::handle found_columns, nb::handle row_counts, nb::handle decode_stock) {
  const Bytes values(found_values, PyBUF_WRITABLE), columns(found_columns, PyBUF_WRITABLE),
      counts(row_counts, PyBUF_WRITABLE);
  std::optional<Task> task;
  std::optional<Bytes> dense;
  const Bytes& whole = nb::isinstance<nb::tuple>(source)
                           ? task.emplace(nb::cast<nb::tuple>(source)).out
                           : dense.emplace(source, PyBUF_WRITABLE);
  require(item_bytes && item_bytes <= 32 && !(item_bytes & (item_bytes - 1)), "bad item size");
  const u64 items = whole.size() / item_bytes, rows = counts.size() / sizeof(i64);
  require(items && rows && items % rows == 0 && !(items / rows >> 32), "bad count of rows");
  require(values.size() >= whole.size() && columns.size() >= items * sizeof(u32),
          "too little room");
  Nonzeros out = {item_bytes, items / rows, values.data(), const_cast<u32*>(columns.items<u32>()),
                  const_cast<i64*>(counts.items<i64>())};
  i64 covered = 0;
  if (task) {
    for (const Range& range : task->ranges) {
      require(range.start >= 0 && range.size > 0 && range.size <= i64(whole.size()) &&
                  range.target == covered && range.size % item_bytes == 0,
              "the ranges must follow each other");
      covered += range.size;
    }
    require(u64(covered) == whole.size(), "the ranges must fill the matrix");
  }
  const ReleasedGil released;
  if (dense) {
    out.drain(whole.data(), 0, items);
  } else {
    const StockDecoder stock = calling(decode_stock, released);
    for (const Range& range : task->ranges) out.drain(task->table, range, stock);
  }
  return out.found;
}

}  // namespace

void bind_decoding(nb::module_& m) {
  nb::class_<Reader>(m, "Reader")
      .def(
          nb::init<const ChunkLayout&, u32, nb::handle, nb::handle, bool, nb::handle, nb::handle>(),
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("numbers") = nb::none(),
          nb::arg("salts") = nb::none())
      .def("head", &Reader::head);
  m.def("decode_batch", &decode_batch);
  m.def("find_nonzeros", &find_nonzeros);
}

}  // namespace gpuarr

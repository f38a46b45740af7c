// Bindings for the ways to write a file that Python lacks. Only Linux has them.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <cerrno>
#include <deque>
#include <system_error>

#include "support.h"

namespace gpuarr {
namespace {

#ifdef __linux__

void write_back(int descriptor, i64 offset, i64 size, bool wait) {
  const ReleasedGil released;
  const unsigned waiting = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER;
  // Waiting consumes a write error that a later fsync would have reported, so report it here.
  if (!sync_file_range(descriptor, offset, size, SYNC_FILE_RANGE_WRITE | (wait ? waiting : 0)))
    return;
  // These say only that the call was interrupted, or is not offered here.
  for (const int harmless : {EINTR, EINVAL, ENOSYS, ESPIPE, EOPNOTSUPP, EPERM}) {
    if (errno == harmless) return;
  }
  throw std::system_error(errno, std::generic_category());
}

long page_faults() {
  rusage usage = {};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

bool write_mapped(int descriptor, i64 offset, const std::vector<nb::handle>& parts) {
  constexpr size_t kLeastBytesPerFault = 64 << 10;  // with more faults, pwrite is faster
  std::deque<Bytes> buffers;
  std::vector<iovec> sources;
  size_t size = 0;
  for (const nb::handle part : parts) {
    const Bytes& buffer = buffers.emplace_back(part);
    sources.push_back({buffer.data(), buffer.size()});
    size += buffer.size();
  }
  const ReleasedGil released;
  void* const pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, offset);
  if (pages == MAP_FAILED) return false;
  madvise(pages, size, MADV_HUGEPAGE);
  // The kernel copies, so a page that cannot be written is an error here. In memcpy it is SIGBUS.
  const iovec target = {pages, size};
  const long before = page_faults();
  const ssize_t copied = process_vm_readv(getpid(), &target, 1, sources.data(), sources.size(), 0);
  const size_t faults = size_t(page_faults() - before);
  munmap(pages, size);
  return copied == ssize_t(size) && faults * kLeastBytesPerFault <= size;
}

#else

void write_back(int, i64, i64, bool) {}
bool write_mapped(int, i64, const std::vector<nb::handle>&) { return false; }

#endif

}  // namespace

void bind_files(nb::module_& m) {
  m.def("write_back", &write_back);
  m.def("write_mapped", &write_mapped);
}

}  // namespace gpuarr

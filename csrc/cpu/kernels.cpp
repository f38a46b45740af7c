#include "kernels.h"

#include <atomic>
#include <stdexcept>

namespace gpuarr {
namespace {

std::vector<Kernels> find_tables() {
  std::vector<Kernels> found = {portable_kernels()};
  if (Kernels faster = found[0]; accelerate(faster)) found.push_back(faster);
  return found;
}

const std::vector<Kernels> tables = find_tables();
std::atomic<const Kernels*> current{&tables.back()};

}  // namespace

const Kernels& kernels() { return *current.load(std::memory_order_relaxed); }

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels& table : tables) names.emplace_back(table.name);
  return names;
}

void use_kernels(const std::string& name) {
  for (const Kernels& table : tables) {
    if (name == table.name) return current.store(&table);
  }
  throw std::invalid_argument("this CPU has no kernels named " + name);
}

#if !defined(__x86_64__) && !(defined(__aarch64__) && defined(__linux__))
bool accelerate(Kernels&) { return false; }
#endif

}  // namespace gpuarr

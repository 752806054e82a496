// Included ahead of every binding: collects its registrations, to be made only on request.
#pragma once

#include <torch/csrc/stable/library.h>

#include <vector>

namespace emulator {

using Library = torch::stable::detail::StableLibrary;
inline std::vector<void (*)(Library&)>& registrations() {
  static std::vector<void (*)(Library&)> all;
  return all;
}

}  // namespace emulator

#define FRACCONV_REGISTER(library)                                                        \
  static void register_kernels(emulator::Library&);                                       \
  static const auto collected = emulator::registrations().emplace_back(register_kernels); \
  static void register_kernels(emulator::Library& library)

// The emulator's Python module. While it is attached, CPU tensors run the CUDA kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "common/binding.h"
#include "include/cuda_runtime.h"
#include "trace.h"

void misbehave(const std::string& fault);
void run_example(const std::string& name, uintptr_t memory, int blocks, int step);

void* fracconv::current_stream(const Tensor&) { return emulator::current_stream; }

PYBIND11_MODULE(_emulator, module) {
  using namespace emulator;
  static std::unique_ptr<Library> library;
  module.def("attach", [](const pybind11::object& card) {
    const auto field = [&](const char* name) { return card.attr(name).cast<int>(); };
    device = {.capability = field("capability"),
              .multiprocessors = field("multiprocessors"),
              .shared_bytes = field("shared_bytes"),
              .reserved_bytes = field("reserved_bytes"),
              .resident_warps = field("resident_warps"),
              .resident_blocks = field("resident_blocks"),
              .l2_bytes = field("l2_bytes"),
              .largest_cluster = field("largest_cluster"),
              .reversed = bool(field("reversed"))};
    grids.clear();
    library = std::make_unique<Library>(Library::Kind::IMPL, "fracconv", "CPU", __FILE__, __LINE__);
    for (const auto registration : registrations()) registration(*library);
  });
  module.def("detach", [] { library.reset(); });
  module.def("run_only_outer_blocks", [](int64_t count) { device.outer_blocks = count; });
  module.def("set_shared_bytes", [](int bytes) { device.shared_bytes = bytes; });
  module.def("set_largest_cluster", [](int blocks) { device.largest_cluster = blocks; });
  module.def("set_l2_bytes", [](int bytes) { device.l2_bytes = bytes; });
  module.def("grids", [] { return grids; });
  module.def("launches", [] { return grids.size(); });
  module.def("largest_grid",
             [] { return grids.empty() ? 0 : std::get<0>(std::ranges::max(grids)); });
  module.def("misbehave", misbehave);
  module.def("run_example", run_example);
  module.def("start_counting", trace::start);
  module.def("stop_counting", trace::stop);
}

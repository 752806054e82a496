// The emulator's Python module. While it is attached, CPU tensors run the CUDA kernels.
#include <pybind11/pybind11.h>

#include "common/binding.h"
#include "include/cuda_runtime.h"

void misbehave(const std::string& fault);

void* fracconv::current_stream(const Tensor&) { return emulator::current_stream; }

PYBIND11_MODULE(_emulator, module) {
  using namespace emulator;
  static std::unique_ptr<Library> library;
  module.def("attach", [](bool reversed, int shared_bytes, int multiprocessors, bool clusters) {
    device = {reversed, shared_bytes, multiprocessors, clusters};
    launches = largest_grid = 0;
    library = std::make_unique<Library>(Library::Kind::IMPL, "fracconv", "CPU", __FILE__, __LINE__);
    for (const auto registration : registrations()) registration(*library);
  });
  module.def("detach", [] { library.reset(); });
  module.def("run_only_outer_blocks", [](int64_t count) { device.outer_blocks = count; });
  module.def("set_shared_bytes", [](int bytes) { device.shared_bytes = bytes; });
  module.def("launches", [] { return launches; });
  module.def("largest_grid", [] { return largest_grid; });
  module.def("misbehave", misbehave);
}

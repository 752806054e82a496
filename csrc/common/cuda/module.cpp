// fracconv._cuda: importing it registers the CUDA kernels.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include "common/binding.h"
#include "common/cuda/probe.h"

namespace fracconv {

void* current_stream(const Tensor& tensor) {
  // Looked up rather than linked, so that the module also builds beside a CPU-only torch.
  static const auto get_stream = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (!get_stream || get_stream(tensor.get_device_index(), &stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("fracconv: torch gave no CUDA stream");
  }
  return stream;
}

}  // namespace fracconv

PYBIND11_MODULE(_cuda, module) {
  module.def(
      "device_error",
      [](int index) {
        const torch::stable::accelerator::DeviceGuard guard(index);
        return fracconv::current_device_error();
      },
      "Why the kernels cannot run on that GPU, or None if they can.");
  module.attr("architectures") = FRACCONV_CUDA_ARCHITECTURES;
  module.attr("toolkit") = fracconv::toolkit_version();
}

// The only layer that knows torch: argument checks, tensors as Maps, and the choice of target.
//
// Every binding is compiled into the CPU module, into the CUDA module (FRACCONV_CUDA), and into
// the tests' emulator, which supplies its own FRACCONV_REGISTER.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "common/kernel.h"

#ifndef FRACCONV_REGISTER
#ifdef FRACCONV_CUDA
#define FRACCONV_REGISTER(library) STABLE_TORCH_LIBRARY_IMPL(fracconv, CUDA, library)
#else
#define FRACCONV_REGISTER(library) STABLE_TORCH_LIBRARY_IMPL(fracconv, CPU, library)
#endif
#endif

namespace fracconv {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

struct ShapeOf {
  const Tensor& tensor;
};
std::ostream& operator<<(std::ostream& out, ShapeOf shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

// Python sees a ValueError.
template <typename... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

DType dtype_of(const Tensor& tensor, const char* name);
ScalarType real_type_of(const Tensor& tensor);
void require_shape(const Tensor& tensor, const char* name, const Shape& shape);
void require_device(const Tensor& tensor, const char* name, const Tensor& like);
// The same device and dtype as `like`, and the given shape.
void require_like(const Tensor& tensor, const char* name, const Tensor& like, const Shape& shape);
Shape shape_of(const Tensor& tensor);

Tensor empty(const Tensor& like, const Shape& shape, ScalarType type, bool channels_last = false);

// A 4-D tensor kept alive beside the Map that points into it.
struct Dense {
  Tensor tensor;
  Map map;
};
// The rule of fracconv/layout.py, which has to work without this module. tests/test_layout.py
// compares the two.
bool is_channels_last(const Tensor& tensor);
// `tensor` itself if it is dense in the layout and aligned for vector access, else a copy.
Dense dense(const Tensor& tensor, const char* name, std::optional<bool> channels_last = {});
Dense dense_empty(const Tensor& like, const Shape& shape, bool channels_last);
// An output that the caller allocated, and that therefore cannot be copied.
Map writable_map(const Tensor& tensor, const char* name, bool channels_last);

void* current_stream(const Tensor& tensor);
Target cpu_target();

class CallContext final : public Context {
 public:
  explicit CallContext(const Tensor& like) : like_(like) {}

 private:
  void* allocate(int64_t bytes) override {
    return held_.emplace_back(empty(like_, {bytes}, ScalarType::Byte)).data_ptr();
  }
  const Tensor& like_;
  std::vector<Tensor> held_;
};

template <Target target>
using TargetTag = std::integral_constant<Target, target>;

// Calls `kernel(target, context)` for the device of `like`.
template <typename Kernel>
void run_on(const Tensor& like, Kernel&& kernel) {
  CallContext context(like);
#ifdef FRACCONV_CUDA
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (like.is_cuda()) guard.emplace(like.get_device_index());  // Not so in the emulator.
  context.stream = current_stream(like);
  kernel(TargetTag<Target::cuda>{}, context);
#else
#ifdef __x86_64__
  if (cpu_target() == Target::avx512) return kernel(TargetTag<Target::avx512>{}, context);
  if (cpu_target() == Target::avx2) return kernel(TargetTag<Target::avx2>{}, context);
#endif
  kernel(TargetTag<Target::baseline>{}, context);
#endif
}

}  // namespace fracconv

#include "common/binding.h"

#include "common/huge_pages.h"

namespace fracconv {
namespace {

// The widest access of a CUDA thread. The CPU kernels use unaligned loads.
#ifdef FRACCONV_CUDA
constexpr uintptr_t kAlignment = 16;
#else
constexpr uintptr_t kAlignment = 1;
#endif

Shape dense_strides(const Shape& shape, bool channels_last) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t rank = shape.size(); rank-- > 0;) {
    const size_t axis = channels_last && rank > 0 ? rank % 3 + 1 : rank;
    strides[axis] = stride;
    stride *= larger<int64_t>(shape[axis], 1);
  }
  return strides;
}

bool is_dense(const Tensor& tensor, bool channels_last) {
  if (tensor.numel() == 0) return true;
  const Shape shape = shape_of(tensor), wanted = dense_strides(shape, channels_last);
  const auto strides = tensor.strides();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != wanted[axis]) return false;
  }
  return true;
}

Map map_of(const Tensor& tensor, const char* name, bool channels_last) {
  const auto size = tensor.sizes();
  return {tensor.data_ptr(), dtype_of(tensor, name), size[0], size[1], size[2],
          size[3],           channels_last};
}

void require_map(const Tensor& tensor, const char* name) {
  require(tensor.dim() == 4, name, " must have 4 dimensions, got shape ", ShapeOf{tensor});
  dtype_of(tensor, name);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '(';
  for (size_t axis = 0; axis < shape.size(); ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << (shape.size() == 1 ? ",)" : ")");
}

std::ostream& operator<<(std::ostream& out, ShapeOf shape) { return out << shape_of(shape.tensor); }

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

DType dtype_of(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return DType::float32;
  if (type == ScalarType::Double) return DType::float64;
  if (type == ScalarType::Half) return DType::float16;
  require(type == ScalarType::BFloat16, name,
          " must be float32, float64, float16 or bfloat16, got ", type);
  return DType::bfloat16;
}

ScalarType real_type_of(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

void require_shape(const Tensor& tensor, const char* name, const Shape& shape) {
  require(shape_of(tensor) == shape, name, " must have shape ", shape, ", got ", ShapeOf{tensor});
}

void require_device(const Tensor& tensor, const char* name, const Tensor& like) {
  const bool same = like.is_cuda()
                        ? tensor.is_cuda() && tensor.get_device_index() == like.get_device_index()
                        : tensor.is_cpu();
  require(same, name, " must be on the same device as the other tensors");
}

void require_like(const Tensor& tensor, const char* name, const Tensor& like, const Shape& shape) {
  require_device(tensor, name, like);
  require(tensor.scalar_type() == like.scalar_type(), name, " must have dtype ", like.scalar_type(),
          ", got ", tensor.scalar_type());
  require_shape(tensor, name, shape);
}

Tensor empty(const Tensor& like, const Shape& shape, ScalarType type, bool channels_last) {
  // Through the dispatcher, so that running out of memory raises torch's own error.
  using torch::headeronly::MemoryFormat;
  Tensor tensor = torch::stable::empty(
      {shape.data(), shape.size()}, type, std::nullopt, like.device(), std::nullopt,
      channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
  if (like.is_cpu()) prefer_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
  return tensor;
}

bool is_channels_last(const Tensor& tensor) {
  const auto size = tensor.sizes();
  return size[1] > 1 && size[2] * size[3] > 1 && tensor.stride(1) == 1;
}

Dense dense(const Tensor& tensor, const char* name, std::optional<bool> channels_last) {
  require_map(tensor, name);
  const bool layout = channels_last ? *channels_last : is_channels_last(tensor);
  if (is_dense(tensor, layout) && uintptr_t(tensor.data_ptr()) % kAlignment == 0) {
    return {tensor, map_of(tensor, name, layout)};
  }
  Dense copy = dense_empty(tensor, shape_of(tensor), layout);
  torch::stable::copy_(copy.tensor, tensor);
  return copy;
}

Dense dense_empty(const Tensor& like, const Shape& shape, bool channels_last) {
  const Tensor tensor = empty(like, shape, like.scalar_type(), channels_last);
  return {tensor, map_of(tensor, "input", channels_last)};
}

Map writable_map(const Tensor& tensor, const char* name, bool channels_last) {
  require_map(tensor, name);
  require(is_dense(tensor, channels_last), name, " must be dense and ",
          channels_last ? "channels-last" : "contiguous");
  return map_of(tensor, name, channels_last);
}

}  // namespace fracconv

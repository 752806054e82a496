// The CPU convolution's entry points. Half-precision tensors are computed in float32.
#include "conv/cpu_dense.h"
#include "conv/cpu_depthwise.h"

namespace fracconv {

using namespace FRACCONV_ISA;

template <>
void conv_forward<kTarget>(const ConvParams& params, Context&) {
  with_dtype(params.input.dtype, [&](auto element) {
    using Real = RealOf<decltype(element)>;
    params.is_depthwise() ? Depthwise<Real>(params).forward() : DenseForward<Real>(params).run();
  });
}

template <>
void conv_backward<kTarget>(const ConvParams& params, Context&) {
  with_dtype(params.input.dtype, [&](auto element) {
    using Real = RealOf<decltype(element)>;
    params.is_depthwise() ? Depthwise<Real>(params).backward() : DenseBackward<Real>(params).run();
  });
}

}  // namespace fracconv

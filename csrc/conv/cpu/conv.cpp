// The CPU convolution's entry points. Start with README.md, beside this file.
#include "conv/cpu/dense_backward.h"
#include "conv/cpu/dense_forward.h"
#include "conv/cpu/direct.h"

namespace fracconv {

using namespace FRACCONV_ISA;

namespace {

template <bool kBackward, typename Real>
void convolve(const ConvParams& params, bool allow_winograd = true) {
  Direct<Real> direct(params, kBackward);
  if (!params.is_depthwise()) {
    DenseShape<Real> shape(params, allow_winograd);
    using Dense = std::conditional_t<kBackward, DenseBackward<Real>, DenseForward<Real>>;
    if (shape.cost <= direct.cost()) {
      const bool accurate = Dense(std::move(shape)).run();
      if (!accurate) convolve<kBackward, Real>(params, /*allow_winograd=*/false);
      return;
    }
  }
  kBackward ? direct.backward() : direct.forward();
}

}  // namespace

template <>
void conv_forward<kTarget>(const ConvParams& params, Context&) {
  params.input.dtype == DType::float64 ? convolve<false, double>(params)
                                       : convolve<false, float>(params);
}

template <>
void conv_backward<kTarget>(const ConvParams& params, Context&) {
  params.input.dtype == DType::float64 ? convolve<true, double>(params)
                                       : convolve<true, float>(params);
}

}  // namespace fracconv

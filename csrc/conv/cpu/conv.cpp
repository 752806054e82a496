// The CPU convolution's entry points. Start with README.md, beside this file.
#include "conv/cpu/dense_backward.h"
#include "conv/cpu/dense_forward.h"
#include "conv/cpu/direct.h"
#include "conv/cpu/folding.h"
#include "conv/cpu/thin.h"

namespace fracconv {

using namespace FRACCONV_ISA;

namespace {

// Those of our kernels that could serve a pass.
template <typename Real>
struct Kernels {
  const ConvParams& params;
  Direct<Real> direct;
  std::optional<Thin<Real>> thin;
  std::optional<DenseChoice<Real>> dense;

  Kernels(const ConvParams& conv, bool backward, bool allow_winograd = true)
      : params(conv), direct(conv, backward) {
    if (params.is_depthwise()) return;
    if (Thin<Real>::serves(params)) thin.emplace(params);
    dense.emplace(params, backward, allow_winograd);
  }

  double least_cost() const {
    return std::min(
        {direct.cost(), thin ? thin->cost() : INFINITY, dense ? dense->cost : INFINITY});
  }

  template <bool kBackward>
  void run_fastest() {
    using Dense = std::conditional_t<kBackward, DenseBackward<Real>, DenseForward<Real>>;
    const double least = least_cost();
    if (dense && dense->cost == least) {
      if (Dense(params, std::move(*dense)).run()) return;
      Kernels(params, kBackward, /*allow_winograd=*/false).template run_fastest<kBackward>();
    } else if (thin && thin->cost() == least) {
      kBackward ? thin->backward() : thin->forward();
    } else {
      kBackward ? direct.backward() : direct.forward();
    }
  }
};

template <bool kBackward>
void convolve(const ConvParams& params) {
  params.input.dtype == DType::float64 ? Kernels<double>(params, kBackward).run_fastest<kBackward>()
                                       : Kernels<float>(params, kBackward).run_fastest<kBackward>();
}

}  // namespace

template <>
void conv_forward<kTarget>(const ConvParams& params, Context&) {
  convolve<false>(params);
}

template <>
void conv_backward<kTarget>(const ConvParams& params, Context&) {
  convolve<true>(params);
}

template <>
std::optional<OrdinaryKernel> ordinary_kernel<kTarget>(const ConvParams& params, bool backward) {
  if (use_of_torch == UseOfTorch::never) return {};
  if (use_of_torch != UseOfTorch::always && !may_repay_torch(params)) return {};
  const Plans plans = folded_plans(params);
  const auto kernel = kernel_for_torch(params, plans, backward);
  if (!kernel || use_of_torch == UseOfTorch::always) return kernel;
  const double ours = Kernels<float>(params, backward).least_cost();
  return torch_cost(params, plans, backward) < ours ? kernel : std::nullopt;
}

template <>
void fold_weight<kTarget>(const ConvParams& params, const Map& kernel) {
  fold(params, kernel);
}

template <>
void unfold_gradient<kTarget>(const ConvParams& params, const Map& grad_kernel) {
  unfold(params, grad_kernel);
}

}  // namespace fracconv

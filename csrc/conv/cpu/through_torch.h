// The calls into torch that ordinary.h's route needs. Only the binding includes this.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "common/binding.h"
#include "conv/cpu/ordinary.h"

namespace fracconv {

class ThroughTorch {
 public:
  ThroughTorch(const ConvParams& params, const Tensor& input, const Tensor& weight, bool backward)
      : params_(params),
        input_(input),
        weight_(weight),
        stride_{params.geometry.stride[0], params.geometry.stride[1]} {
    run_on(input, [&](auto target, Context&) {
      kernel_ = ordinary_kernel<target.value>(params, backward);
    });
  }

  explicit operator bool() const { return kernel_.has_value(); }
  bool gives_weight_gradient() const { return kernel_->gives_weight_gradient; }

  Tensor forward(const OptionalTensor& bias) const {
    AtenTensorHandle shift = bias ? bias->get() : nullptr, output = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_convolution(
        input_.get(), folded().get(), bias ? &shift : nullptr, stride_, 2, kernel_->padding, 2,
        kernel_->dilation, 2, /*transposed=*/0, kNoPadding, 2, params_.groups, &output));
    return dense(Tensor(output), "output", params_.input.channels_last).tensor;
  }

  // Returns the input's gradient, and writes the others where `params` says.
  OptionalTensor backward(const Tensor& grad_output) const {
    const bool for_kernel =
        gives_weight_gradient() && (params_.grad_weight.data || params_.grad_field);
    const int32_t wanted[] = {params_.grad_input.data != nullptr, for_kernel, false};
    AtenTensorHandle handles[3] = {};
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_convolution_backward(
        grad_output.get(), input_.get(), folded().get(), nullptr, 0, stride_, 2, kernel_->padding,
        2, kernel_->dilation, 2, /*transposed=*/0, kNoPadding, 2, params_.groups, wanted, 3,
        &handles[0], &handles[1], &handles[2]));
    const Tensor found[] = {Tensor(handles[0]), Tensor(handles[1]), Tensor(handles[2])};
    if (for_kernel) {
      const Dense grad_kernel = dense(found[1], "the kernel's gradient");
      run_on(input_, [&](auto target, Context&) {
        unfold_gradient<target.value>(params_, grad_kernel.map);
      });
    }
    if (!wanted[0]) return std::nullopt;
    return dense(found[0], "the input's gradient", params_.input.channels_last).tensor;
  }

 private:
  static constexpr int64_t kNoPadding[2] = {};

  Tensor folded() const {
    if (kernel_->keeps_taps) return weight_;
    const Shape shape{params_.weight.batch, params_.weight.channels, kernel_->size[0],
                      kernel_->size[1]};
    const Dense kernel = dense_empty(input_, shape, params_.input.channels_last);
    run_on(input_, [&](auto target, Context&) { fold_weight<target.value>(params_, kernel.map); });
    return kernel.tensor;
  }

  const ConvParams& params_;
  const Tensor &input_, &weight_;
  const int64_t stride_[2];
  std::optional<OrdinaryKernel> kernel_;
};

}  // namespace fracconv

// Our side of the route through torch: see ordinary.h.
#pragma once

#include "conv/cpu/costs.h"
#include "conv/cpu/ordinary.h"
#include "conv/cpu/packed_weights.h"

namespace fracconv::FRACCONV_ISA {

inline Plans folded_plans(const ConvParams& params) {
  return {.y = folded_plan(params.geometry, 0, params.grad_field),
          .x = folded_plan(params.geometry, 1, params.grad_field)};
}

// Nothing if the fold has gaps, or if oneDNN cannot be trusted with it.
inline std::optional<OrdinaryKernel> kernel_for_torch(const ConvParams& params, const Plans& plans,
                                                      bool backward) {
  // oneDNN gets some outputs wrong that are one pixel wide and read a single channel. In bfloat16
  // it also gets the weight's gradient wrong at some shapes, and never returns from some depthwise
  // kernels with a padding of 7 or more. All three were seen in torch 2.14.
  constexpr int kMostGroupedPadding = 3;
  const bool halves = params.input.dtype == DType::bfloat16;
  if (!halves && params.input.dtype != DType::float32) return {};
  if (params.output.width == 1) return {};
  const int64_t channels = (backward ? params.output : params.input).channels / params.groups;
  const int64_t pixels = backward ? params.output.batch * params.output.pixels() : 0;
  if (!halves && std::max(pixels, channels * plans.slots()) > kLongestSum) return {};
  if (halves && backward && (!params.grad_input.data || params.groups > 1)) return {};
  OrdinaryKernel kernel{.keeps_taps = plans.keeps_taps(), .gives_weight_gradient = !halves};
  for (int axis = 0; axis < 2; ++axis) {
    const AxisPlan& plan = plans.along(axis);
    const int reach = -plan.reads.front().offset[0];
    const int gap = plan.slots() > 1 ? plan.reads[1].offset[0] + reach : 1;
    for (int slot = 0; slot < plan.slots(); ++slot) {
      if (plan.reads[slot].offset[0] != slot * int64_t{gap} - reach) return {};
    }
    if (reach < 0 || (halves && params.groups > 1 && reach > kMostGroupedPadding)) return {};
    kernel.size[axis] = plan.slots(), kernel.padding[axis] = reach, kernel.dilation[axis] = gap;
  }
  return kernel;
}

// The sum of `body(a slice of the weight, the same of the kernel, room for a copy of that)`.
template <typename Body>
Gradients sum_over_slices(const ConvParams& params, const Plans& plans, const Map& kernel,
                          Body body) {
  constexpr int64_t kRowsAtOnce = 32, kCostOfAWeight = 2;
  ConvParams of_kernel = params;
  of_kernel.weight = kernel;
  // Groups make no difference to a fold, so all the output channels count as one.
  const auto layout_of = [&](const ConvParams& conv) -> WeightLayout<float> {
    return {conv, plans, /*backward=*/false, kernel.channels, kernel.batch, kRowsAtOnce};
  };
  const WeightLayout<float> taps = layout_of(params), pixels = layout_of(of_kernel);
  const Grid grid(threads_for(kCostOfAWeight * kernel.size()), {taps.group_panels},
                  {kernel.channels, kLanes<float>});
  return grid.sum([&](const Grid::Cell& cell) {
    const Scratch<float> copy(kernel.pixels() * std::min(kRowsAtOnce, kernel.channels) *
                              kPanel<float>);
    Gradients found;
    for (int64_t index = cell[0].first; index < cell[0].end(); ++index) {
      each_piece(cell[1], kRowsAtOnce, [&](IndexRange rows) {
        const auto panel = taps.panel(index);
        found += body(taps.slice(panel, rows), pixels.slice(panel, rows), copy.data());
      });
    }
    return found;
  });
}

inline void fold(const ConvParams& params, const Map& kernel) {
  const Plans plans = folded_plans(params);
  sum_over_slices(params, plans, kernel, [&](const auto& taps, const auto& pixels, float* copy) {
    pack_weights<float>(plans, params.weight, taps, sample_finder(plans, taps, copy));
    pixels.write(kernel, copy);
    return Gradients{};
  });
}

inline void unfold(const ConvParams& params, const Map& grad_kernel) {
  const Plans plans = folded_plans(params);
  const Gradients found = sum_over_slices(
      params, plans, grad_kernel, [&](const auto& taps, const auto& pixels, float* copy) {
        pixels.read(grad_kernel, copy);
        return write_unpacked_gradient(plans, params, taps, copy);
      });
  write_field_gradient(params, found);
}

}  // namespace fracconv::FRACCONV_ISA

// Estimates of time, by which the CPU convolution picks its kernel, its plans and its threads.
//
// The unit is one vector multiply-add, and a backward pass counts one of its two matrix products.
// The constants are for an AMD EPYC core with AVX-512. The factors and the costs of moving were
// fitted to about 1,000 timed passes of random layers, and predict a time to within 15 to 45%. The
// others are estimates from profiles.
#pragma once

#include "conv/conv.h"
#include "conv/cpu/indices.h"
#include "conv/cpu/pairs.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

// Reading the input and writing the output, at these costs for a vector in either layout.
template <typename Real>
double moving_cost(const ConvParams& params, double channels_last, double contiguous) {
  return (params.input.channels_last ? channels_last : contiguous) *
         double(params.input.size() + params.output.size()) / kLanes<Real>;
}

// One pass of the dense kernel with these plans.
template <typename Real>
double dense_cost(const ConvParams& params, const AxisPlan& y, const AxisPlan& x, bool in_pairs,
                  bool backward) {
  constexpr double kBroadcast = 0.1;  // Loading one channel of a sample into all lanes.
  constexpr double kInPairs = 0.58;   // Half the multiplications, and the rounding of the operands.
  constexpr double kFindSlot = 16, kGatherVector = 8;
  constexpr double kBlendingAxis = 0.25;  // The share that each adds to the cost of gathering.
  constexpr double kWritePoint = 4, kWriteVector = 12;
  // For each vector of packed weights. Backward they are mixed back as well, for one more product.
  constexpr double kMixForward = 8, kMixBackward = 22, kReadTap = 10;
  constexpr double kTilesPerMixing = 128;

  const int64_t inputs = params.weight.channels, outputs = params.weight.batch / params.groups;
  const double input_vectors = ceil_div(inputs, kLanes<Real>);
  const double output_vectors = ceil_div(outputs, kLanes<Real>);
  const double tiles = double(params.input.batch) * y.tiles() * x.tiles();
  const double points = y.points() * x.points(), samples = points * y.slots() * x.slots();
  const double weights = backward ? outputs * input_vectors : inputs * output_vectors;

  // For one sample. Only along x are the slots that fall off the map skipped: see TileBlock.
  const double multiplying =
      (weights + kBroadcast * inputs) * (in_pairs ? kInPairs : 1) * x.coverage();
  const double gathering = (kFindSlot / std::sqrt(points) + kGatherVector * input_vectors) *
                           (1 + kBlendingAxis * (y.interpolates + x.interpolates));
  const bool keeps_taps = y.mixing.is_identity() && x.mixing.is_identity();
  const double mixing = keeps_taps ? 0
                                   : (backward ? kMixBackward : kMixForward) * weights *
                                         std::max(1.0, tiles / kTilesPerMixing);
  const double writing = tiles * points * (kWritePoint + kWriteVector * output_vectors);
  constexpr double kWaiting = 1.45;  // For memory, mostly.
  return moving_cost<Real>(params, 4, 11) +
         kWaiting * params.groups *
             (samples * (tiles * (multiplying + gathering) + mixing) + writing +
              kReadTap * params.weight.pixels() * weights);
}

struct DirectCost {
  double rows;     // Shared among the threads.
  double weights;  // Paid by one, before the others start.
};

// One pass of the direct kernel, which reads `source` and writes `target`.
template <typename Real>
DirectCost direct_cost(const ConvParams& params, const Plans& plans, const Map& source,
                       const Map& target, int64_t weights, bool backward, bool in_place) {
  constexpr double kMultiplyAdd = 1.9;  // With its share of the loads.
  constexpr double kReadVector = 6;     // From the source into the ring of rows.
  // For each weight. Backward they are also rearranged, one by one.
  constexpr double kPackForward = 1, kPackBackward = 3;

  const double multiplying =
      kMultiplyAdd * plans.slots() * plans.y.coverage() * params.output.pixels();
  const double reading = kReadVector * source.pixels();
  const int64_t sources_each = source.channels / params.groups;
  return {.rows = (multiplying + reading) * target.batch * sources_each *
                      ceil_div(target.channels, kLanes<Real>) +
                  moving_cost<Real>(params, in_place ? 2 : 14, 21),
          .weights = (backward ? kPackBackward : kPackForward) * weights};
}

// One pass of the thin kernel, with this many samples for each output.
template <typename Real>
double thin_cost(const ConvParams& params, int64_t samples) {
  constexpr double kMultiplyAdd = 1.3, kGatherVector = 9, kReadNumber = 2, kWriteVector = 10;
  const Map& output = params.output;
  const double output_vectors = ceil_div(output.channels, kLanes<Real>);
  const double row = output.width * output_vectors * (kMultiplyAdd * samples + kWriteVector) +
                     kGatherVector * samples * (ceil_div(output.width, kLanes<Real>) + 2);
  return row * output.batch * output.height + kReadNumber * params.input.size() +
         moving_cost<Real>(params, 0, 6);
}

// A call of torch's convolution costs this much before it starts.
constexpr double kCallTorch = 300e3;

// A quick way to rule that route out.
inline bool may_repay_torch(const ConvParams& params) {
  const bool has_kernels = kTarget == Target::avx512
                               ? params.input.dtype != DType::bfloat16 || kHasBfloat16
                               : kTarget == Target::avx2 && params.input.dtype != DType::bfloat16;
  return has_kernels && double(params.output.size()) * params.weight.image_size() > 4 * kCallTorch;
}

// One pass through torch, with these folded plans.
inline double torch_cost(const ConvParams& params, const Plans& plans, bool backward) {
  constexpr int64_t lanes = kLanes<float>;
  const Map &input = params.input, &output = params.output, &weight = params.weight;
  const bool halves = input.dtype == DType::bfloat16, depthwise = params.is_depthwise();
  // Not measured: Intel's matrix units multiply bfloat16 many times as fast as vectors do.
  if (halves && has_matrix_units() && !depthwise) return 0;
  if (backward && (halves || depthwise)) return INFINITY;

  const double vectors = depthwise ? ceil_div(weight.batch, lanes)
                                   : input.channels * ceil_div(weight.batch / params.groups, lanes);
  const double multiply_add = depthwise ? 2.1 : halves && has_fast_pairs() ? 0.66 : 1.22;
  const double reordering = depthwise ? 150 : 35, folding = depthwise ? 400 : 110;
  const double outputs = output.batch * output.pixels();
  const double all = kCallTorch + moving_cost<float>(params, 9, 45) +
                     plans.slots() * vectors *
                         (multiply_add * outputs + reordering + (plans.keeps_taps() ? 0 : folding));
  constexpr double kBackwardProduct = 2;  // Against a forward one. At stride 2 it can be far more.
  return backward && params.grad_input.data ? kBackwardProduct * all : all;
}

// Fewer threads than torch has, if the work would not pay for waking them.
inline int64_t threads_for(double cost) {
  constexpr double kLeastForAThread = 24000;  // A few microseconds. Set by hand.
  return int64_t(std::clamp<double>(cost / kLeastForAThread, 1, thread_count()));
}

}  // namespace fracconv::FRACCONV_ISA

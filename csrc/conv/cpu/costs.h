// Estimates of time, by which the CPU convolution picks its kernel, its plans and its threads.
//
// The unit is one vector multiply-add, and a backward pass counts one of its two matrix products.
// The constants are for an AMD EPYC core with AVX-512. Those of the dense kernel and of torch's
// were fitted to about 8,000 timed passes of random layers, and predict nine in ten of the dense
// ones to within 25%. The others are good to about 45%.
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
  constexpr double kMultiplyAdd = 0.95;
  // For a vector of samples: stored whole, stored in pairs, and for each slope of the field.
  constexpr double kGather = 13.5, kGatherPairs = 10, kSlope = 4.5;
  constexpr double kLineVector = 4.5, kStartSlot = 57, kWriteVector = 14;
  // For each vector of packed weights. Backward they are mixed back as well.
  constexpr double kMixForward = 12.5, kMixBackward = 19.5, kReadTap = 23;
  // Weights' sums that leave L2 slow the products, and padded groups are staged one at a time.
  constexpr double kSecondCache = 1e6, kFromFarther = 0.12, kPaddedVector = 21;

  const int64_t inputs = params.weight.channels, outputs = params.weight.batch / params.groups;
  const double input_vectors = ceil_div(inputs, kLanes<Real>);
  const double output_vectors = ceil_div(outputs, kLanes<Real>);
  const double rows = double(params.input.batch) * y.tiles(), tiles = rows * x.tiles();
  const double points = y.points() * x.points(), samples = points * y.slots() * x.slots();
  const double weights = backward ? outputs * input_vectors : inputs * output_vectors;
  const double words = in_pairs ? weights / 2 : weights;

  // For one sample. Only along x are most slots that fall off the map skipped: see TileBlock.
  const bool leaves_cache = backward && samples * words * kVectorBytes > kSecondCache;
  const double multiplying = words * (kMultiplyAdd * x.coverage() + leaves_cache * kFromFarther);
  const int slopes = params.grad_field ? y.interpolates + x.interpolates : 0;
  const double gathering = input_vectors * ((in_pairs ? kGatherPairs : kGather) + kSlope * slopes);
  const bool keeps_taps = y.mixing.is_identity() && x.mixing.is_identity();
  const double mixing = keeps_taps ? 0 : (backward ? kMixBackward : kMixForward) * weights;

  const double columns = double(x.tiles()) * (x.winograd ? kWinogradOutputs * x.slots() : x.stride);
  const double lines =
      rows * y.slots() *
      (kLineVector * y.points() * columns * input_vectors + kStartSlot * x.slots());
  const auto padding = [&](const Map& map, int64_t channels) {
    const bool is_padded = params.groups > 1 && channels % kLanes<Real>;
    return is_padded * kPaddedVector * map.batch * map.pixels() * ceil_div(channels, kLanes<Real>);
  };
  return moving_cost<Real>(params, 10, 21) +
         params.groups * (samples * (tiles * (multiplying + gathering) + mixing) + lines +
                          tiles * points * kWriteVector * output_vectors +
                          kReadTap * params.weight.pixels() * weights +
                          padding(params.input, inputs) + padding(params.output, outputs));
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
                  moving_cost<Real>(params, in_place ? 5 : 20, 21),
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
constexpr double kCallTorch = 380e3;

// A quick way to rule that route out.
inline bool may_repay_torch(const ConvParams& params) {
  const bool has_kernels = kTarget == Target::avx512
                               ? params.input.dtype != DType::bfloat16 || kHasBfloat16
                               : kTarget == Target::avx2 && params.input.dtype != DType::bfloat16;
  return has_kernels && double(params.output.size()) * params.weight.image_size() > 3 * kCallTorch;
}

// One pass through torch, with these folded plans.
inline double torch_cost(const ConvParams& params, const Plans& plans, bool backward) {
  constexpr int64_t lanes = kLanes<float>;
  const Map &output = params.output, &weight = params.weight;
  const bool halves = params.input.dtype == DType::bfloat16, depthwise = params.is_depthwise();
  // Not measured: Intel's matrix units multiply bfloat16 many times as fast as vectors do.
  if (halves && has_matrix_units() && !depthwise) return 0;
  if (backward && (halves || depthwise)) return INFINITY;

  // oneDNN pads groups to whole vectors too, and is slow with them.
  const int64_t inputs = params.groups > 1 ? round_up(weight.channels, lanes) : weight.channels;
  const double vectors =
      depthwise ? ceil_div(weight.batch, lanes)
                : params.groups * inputs * ceil_div(weight.batch / params.groups, lanes);
  const double multiply_add = depthwise ? 2.1 : halves && has_fast_pairs() ? 0.6 : 1.15;
  const double reordering = depthwise ? 700 : backward ? 135 : 42, folding = 45;
  const double outputs = output.batch * output.pixels();
  const bool is_grouped = params.groups > 1 && !depthwise;
  return kCallTorch +
         (backward ? moving_cost<float>(params, 42, 80)
                   : moving_cost<float>(params, is_grouped ? 17 : 6, 50)) +
         plans.slots() * vectors *
             (multiply_add * outputs + reordering + (plans.keeps_taps() ? 0 : folding));
}

// Fewer threads than torch has, if the work would not pay for waking them.
inline int64_t threads_for(double cost) {
  constexpr double kLeastForAThread = 24000;  // A few microseconds. Set by hand.
  return int64_t(std::clamp<double>(cost / kLeastForAThread, 1, thread_count()));
}

}  // namespace fracconv::FRACCONV_ISA

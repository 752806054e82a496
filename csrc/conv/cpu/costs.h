// Estimates of time, by which the CPU convolution picks its kernel, its plans and its threads.
//
// The unit is one vector multiply-add. The constants are estimates from profiles, not a fit. They
// were checked as a whole by timing every plausible choice, on two AMD EPYC cores, for both passes
// of 900 random layers with 1 to 1,024 channels a group, 7 to 80 pixels a side and 3 to 7 taps (600
// with AVX-512, 300 with AVX2). The estimates' choice took 3 to 5% longer than the best one in the
// geometric mean, and 2.9 times as long at worst. A plain rule (the direct kernel for groups
// narrower than a vector, else the fewest multiplications) does nearly as well in the mean, but is
// up to 4 times slower than this choice on layers with one input or output channel.
#pragma once

#include "conv/conv.h"
#include "conv/cpu/gemm.h"
#include "conv/cpu/plan.h"

namespace fracconv::FRACCONV_ISA {

// One pass of the dense kernel with these plans.
template <typename Real>
double dense_cost(const ConvParams& params, const AxisPlan& y, const AxisPlan& x, bool in_pairs) {
  constexpr double kBroadcast = 0.3;  // Loading one channel of a sample into all lanes.
  constexpr double kInPairs = 0.58;   // Half the multiplications, and the rounding of the operands.
  constexpr double kGatherSample = 4, kGatherVector = 3;
  constexpr double kBlendingAxis = 0.7;  // The share that each adds to the cost of gathering.
  constexpr double kWritePoint = 8, kWriteVector = 5;
  constexpr double kCopyWeights = 10, kMixWeights = 20;  // For each vector of packed weights.

  const int64_t inputs = params.weight.channels, outputs = params.weight.batch / params.groups;
  const double input_vectors = ceil_div(inputs, kLanes<Real>);
  const double output_vectors = ceil_div(outputs, kLanes<Real>);
  const double tiles = double(params.input.batch) * y.tiles() * x.tiles();
  const double points = y.points() * x.points(), samples = points * y.slots() * x.slots();

  // For one sample. Only along x are the slots that fall off the map skipped: see TileBlock.
  const double multiplying =
      inputs * (output_vectors + kBroadcast) * (in_pairs ? kInPairs : 1) * x.coverage();
  const double gathering = (kGatherSample + kGatherVector * input_vectors) *
                           (1 + kBlendingAxis * (y.interpolates + x.interpolates));
  const bool keeps_taps = y.mixing.is_identity() && x.mixing.is_identity();
  const double packing = (keeps_taps ? kCopyWeights : kMixWeights) * inputs *
                         round_up(outputs, kPanel<Real>) / kLanes<Real>;
  const double writing = tiles * points * (kWritePoint + kWriteVector * output_vectors);
  return params.groups * (samples * (tiles * (multiplying + gathering) + packing) + writing);
}

struct DirectCost {
  double rows;     // Shared among the threads.
  double weights;  // Paid by one, before the others start.
};

// One pass of the direct kernel, which reads `source` and writes `target`.
template <typename Real>
DirectCost direct_cost(const ConvParams& params, const Plans& plans, const Map& source,
                       const Map& target, int64_t weights, bool backward) {
  constexpr double kMultiplyAdd = 1.25;  // With its share of the loads.
  constexpr double kReadVector = 4;      // From the source into the ring of rows.
  // For each weight. Backward they are also rearranged, one by one.
  constexpr double kPackForward = 1, kPackBackward = 3;

  const double multiplying =
      kMultiplyAdd * plans.slots() * plans.y.coverage() * params.output.pixels();
  const double reading = kReadVector * source.pixels();
  const int64_t sources_each = source.channels / params.groups;
  return {.rows = (multiplying + reading) * target.batch * sources_each *
                  ceil_div(target.channels, kLanes<Real>),
          .weights = (backward ? kPackBackward : kPackForward) * weights};
}

// Fewer threads than torch has, if the work would not pay for waking them.
inline int64_t threads_for(double cost) {
  constexpr double kLeastForAThread = 16384;  // A few microseconds. Set by hand.
  return int64_t(std::clamp<double>(cost / kLeastForAThread, 1, thread_count()));
}

// Into how many parts the dense kernel cuts one group's backward pass, in each of three ways.
struct BackwardParts {
  int64_t images = 1, channels = 1;  // The channels are the input's, in whole panels.
  int64_t gradients = 1;             // With 2, the weight's and the input's go to separate threads.
};

// Every way repeats some work in each part: cutting the images repeats the packing of the weights,
// and the other two repeat the transform of the output's gradient.
//
// The two constants were set by hand, and checked as above on 300 layers and two threads: 3% slower
// than the best cut in the mean, and 1.4 times at worst. More threads have not been timed.
template <typename Real>
BackwardParts cut_backward(const ConvParams& params, const Plans& plans, int64_t threads,
                           int64_t most_gradients) {
  constexpr int64_t kPackingInTiles = 32, kTransformInChannels = 16;

  const int64_t batch = params.input.batch, inputs = params.weight.channels;
  const int64_t panels = ceil_div(inputs, kPanel<Real>);
  BackwardParts best;
  int64_t least = INT64_MAX;
  for (int64_t gradients = 1; gradients <= most_gradients; ++gradients) {
    for (int64_t channels = 1; channels <= std::min(threads / gradients, panels); ++channels) {
      const int64_t images = std::min(batch, threads / gradients / channels);
      const int64_t channels_each = std::min(ceil_div(panels, channels) * kPanel<Real>, inputs);
      const int64_t tiles_each = ceil_div(batch, images) * plans.tiles_per_image();
      const int64_t cost =
          (channels_each / gradients + kTransformInChannels) * (tiles_each + kPackingInTiles);
      if (cost < least) {
        least = cost;
        best = {.images = images, .channels = channels, .gradients = gradients};
      }
    }
  }
  return best;
}

}  // namespace fracconv::FRACCONV_ISA

// The weight's and the field's gradients on mma.sync, from sm_80 on, with no columns.
//
// The weight has too few tiles to fill a GPU, so the pixels are split into parts. Each block sums
// one tile over one part (mma_gradients.cuh), and a second launch adds the parts in a fixed order:
// there are no atomics, and repeated runs agree bit for bit. The weight's gradient takes the
// products of an ordinary 3 x 3, and the field's takes 12 / 9 of them.
//
// Architectures: from sm_80
#include "conv/cuda/fused/mma_gradients.cuh"
#include "conv/cuda/gather.cuh"

namespace fracconv {
namespace {

// What starting a block, writing its sums and adding them up costs, in steps. An estimate from the
// 144 KB that a block writes, not a timing.
constexpr int kPartCostInSteps = 8;
// Longer running sums would lose precision.
constexpr int kMaxPartSteps = 4096;

struct Split {
  int output_tiles, input_tiles;
  int steps, parts, part_steps;
  bool for_field;  // Then the grid is there twice, once for each axis.

  FRACCONV_INLINE int tiles() const { return output_tiles * input_tiles; }
  int64_t blocks() const { return int64_t{tiles()} * parts * (for_field ? 2 : 1); }
};

// Takes the number of parts that finishes soonest, with one block to a multiprocessor at a time.
Split split_of(const ConvParams& params, bool for_field) {
  const Map &input = params.input, &weight = params.weight;
  const int64_t bands = ceil_div(input.height, kBandRows),
                posts = input.batch * bands * input.width;
  const int step_posts = input.dtype == DType::float32 ? kStepPosts<float> : kStepPosts<Half>;
  Split split{.output_tiles = int(ceil_div(weight.batch, kTileChannels)),
              .input_tiles = int(ceil_div(weight.channels, kTileChannels)),
              .steps = int(ceil_div(posts, step_posts)),
              .parts = 1,
              .for_field = for_field};
  const int64_t blocks_each = split.blocks(), multiprocessors = multiprocessor_count();
  const int64_t fewest = ceil_div(split.steps, kMaxPartSteps);
  const int64_t fewest_waves = ceil_div(fewest * blocks_each, multiprocessors);
  int64_t least_cost = INT64_MAX;
  for (int64_t waves = fewest_waves; waves < fewest_waves + 4; ++waves) {
    const int64_t part_steps = ceil_div(split.steps, waves * multiprocessors / blocks_each);
    const int64_t cost = waves * (part_steps + kPartCostInSteps);
    if (cost < least_cost) least_cost = cost, split.part_steps = int(part_steps);
  }
  split.parts = int(ceil_div(split.steps, split.part_steps));
  return split;
}

// `partials` is (part, output channel, tap, input channel) for the weight's gradient, and
// (axis, part, tile) for the field's.
template <typename T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    conv_fused_gradient_kernel(ConvParams params, Split split, float* partials) {
  const Map& weight = params.weight;
  // Blocks that read the same pixels are neighbours, so that all but the first find them in L2.
  const int tile = blockIdx.x % split.tiles(), axes = split.for_field ? 2 : 1;
  const int axis = blockIdx.x / split.tiles() % axes, part = blockIdx.x / split.tiles() / axes;
  const int first_step = part * split.part_steps;
  GradientBlock<T> block(params, split.for_field ? Gradient(axis) : Gradient::weight,
                         tile / split.input_tiles * kTileChannels,
                         tile % split.input_tiles * kTileChannels, first_step);
  block.sum(smaller(split.part_steps, split.steps - first_step));

  const int inputs = int(weight.channels);
  if (!split.for_field) {
    float* own = partials + part * weight.size();
    block.for_each_sum([&]<int kRun>(int output, int input, int tap, const float (&sums)[kRun]) {
      Pack<float, kRun>::from(sums).store(own + (output * 9 + tap) * inputs + input);
    });
    return;
  }
  float total[1] = {};
  const int input_step = int(weight.channel_stride()), tap_step = int(weight.pixel_stride());
  block.for_each_sum([&]<int kRun>(int output, int input, int tap, const float (&sums)[kRun]) {
    const T* taps = weight.as<T>() + output * 9 * inputs + input * input_step + tap * tap_step;
#pragma unroll
    for (int i = 0; i < kRun; ++i) total[0] += sums[i] * widen(taps[i * input_step]);
  });
  team_sum(total, {.size = kGradientThreads, .columns = 1},
           shared_memory<float>() + GradientBlock<T>::kSharedBytes / sizeof(float));
  if (threadIdx.x == 0) partials[(axis * split.parts + part) * split.tiles() + tile] = total[0];
}

// A thread for each element of the weight.
__global__ void __launch_bounds__(kThreads)
    conv_fused_add_parts_kernel(const float* partials, int parts, Map grad_weight) {
  const unsigned index = unsigned(global_thread()), inputs = unsigned(grad_weight.channels);
  if (index >= grad_weight.size()) return;
  float sum = 0;
#pragma unroll 16
  for (int part = 0; part < parts; ++part) sum += partials[part * grad_weight.size() + index];
  const unsigned input = index % inputs, tap = index / inputs % 9, output = index / inputs / 9;
  store_as(grad_weight.data, grad_weight.dtype, grad_weight.index(output, input, tap), sum);
}

template <typename T>
constexpr int kSharedBytes =
    GradientBlock<T>::kSharedBytes + kGradientThreads / kWarp * sizeof(float);

// Returns the partial sums.
float* multiply(const ConvParams& params, const Split& split, Context& context) {
  float* partials =
      context.scratch<float>(split.for_field ? split.blocks() : split.parts * params.weight.size());
  with_tensor_core_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    launch(conv_fused_gradient_kernel<T>,
           {.blocks = split.blocks(), .threads = kGradientThreads, .shared_bytes = kSharedBytes<T>},
           context, params, split, partials);
  });
  return partials;
}

}  // namespace

void mma_gradients(const ConvParams& params, Context& context) {
  if (params.grad_weight.data) {
    const Split split = split_of(params, false);
    const float* partials = multiply(params, split, context);
    launch(conv_fused_add_parts_kernel,
           {.blocks = ceil_div(params.weight.size(), kThreads), .threads = kThreads}, context,
           partials, split.parts, params.grad_weight);
  }
  if (params.grad_field) {
    const Split split = split_of(params, true);
    sum_partials(multiply(params, split, context), DType::float32, 2, split.blocks() / 2,
                 params.grad_field, DType::float64, context);
  }
}

double mma_gradients_fill(const ConvParams& params) {
  const Split split = split_of(params, false);
  double step_products = 0;
  with_tensor_core_dtype(params.input.dtype, [&](auto element) {
    require_shared_bytes(kSharedBytes<decltype(element)>);
    step_products = kStepPosts<decltype(element)> * kBandRows * kTileChannels * kTileChannels;
  });
  const double steps = double(round_up(split.blocks(), multiprocessor_count())) * split.part_steps;
  return double(params.input.size()) * params.weight.batch / (steps * step_products);
}

}  // namespace fracconv

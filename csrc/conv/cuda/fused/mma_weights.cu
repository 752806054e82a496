// Packs the weight into the order in which the fused convolution's stages copy it (WeightLayout).
//
// A thread takes all nine taps of one column for 16 bytes of input channels, and writes nine runs.
// Neighbouring threads take neighbouring columns, so the writes are coalesced.
//
// Architectures: from sm_80
#include "conv/cuda/fused/fused.cuh"

namespace fracconv {
namespace {

constexpr int kThreads = 64;  // Weights are small, and small blocks spread them over more of a GPU.

// `Bits` is an unsigned integer as wide as an element.
template <typename Bits>
struct alignas(16) Run {
  Bits elements[kPackWidth<Bits>];
};

template <typename Bits>
__device__ __forceinline__ void read_taps(const FusedParams& params, int output, int first_input,
                                          Run<Bits> (&taps)[9]) {
  constexpr int kWidth = kPackWidth<Bits>;
  const Map& weight = params.weight;
  if (params.transposed) {  // The two kinds of channel change places, and the taps are mirrored.
    const Bits* source = weight.as<Bits>() + weight.index(first_input, output, 0);
    const int input_step = int(weight.image_size()), tap_step = int(weight.pixel_stride());
#pragma unroll
    for (int i = 0; i < 9 * kWidth; ++i) {
      taps[8 - i % 9].elements[i / 9] = source[i / 9 * input_step + i % 9 * tap_step];
    }
    return;
  }
  // In either layout, the elements lie in nine aligned runs.
  const Bits* source = weight.as<Bits>() + weight.index(output, first_input, 0);
  const int step = weight.channels_last ? int(weight.channels) : kWidth;
  Run<Bits> runs[9];
#pragma unroll
  for (int i = 0; i < 9; ++i)
    taps[i] = runs[i] = *reinterpret_cast<const Run<Bits>*>(source + i * step);
  if (weight.channels_last) return;
#pragma unroll
  for (int i = 0; i < 9 * kWidth; ++i) {
    taps[i % 9].elements[i / 9] = runs[i / kWidth].elements[i % kWidth];
  }
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    conv_fused_pack_kernel(FusedParams params, WeightLayout layout, Run<Bits>* packed) {
  int64_t column_tile = global_thread();
  const int column = int(pop_digit(column_tile, layout.columns));
  const int run = int(pop_digit(column_tile, layout.runs));
  const int chunk = int(pop_digit(column_tile, layout.chunks));
  const int output = int(column_tile) * layout.columns + channel_of_column<Bits>(column);
  Run<Bits> taps[9] = {};
  if (output < params.output.channels) {
    read_taps(params, output, (chunk * layout.runs + run) * kPackWidth<Bits>, taps);
  }

  const int tap_size = layout.runs * layout.group_columns, stage_size = layout.stage_bytes() / 16;
  const int group = column / layout.group_columns;
  packed += (column_tile * layout.chunks + chunk) * 3 * stage_size + group * 3 * tap_size +
            run * layout.group_columns + column % layout.group_columns;
#pragma unroll
  for (int tap = 0; tap < 9; ++tap) {
    if constexpr (sizeof(Bits) == 4) {
#pragma unroll
      for (Bits& element : taps[tap].elements) element = round_to_tf32(element);
    }
    packed[tap / 3 * stage_size + tap % 3 * tap_size] = taps[tap];
  }
}

template <typename Bits>
const char* pack(const FusedParams& params, const WeightLayout& layout, Context& context) {
  // A multiple of kThreads, as there are at least two runs of 32 columns.
  const int64_t threads =
      int64_t{layout.column_tiles} * layout.chunks * layout.runs * layout.columns;
  Run<Bits>* packed = context.scratch<Run<Bits>>(9 * threads);
  launch(conv_fused_pack_kernel<Bits>, {.blocks = threads / kThreads, .threads = kThreads}, context,
         params, layout, packed);
  return reinterpret_cast<const char*>(packed);
}

}  // namespace

const char* pack_weights(const FusedParams& params, const WeightLayout& layout, Context& context) {
  return params.weight.dtype == DType::float32 ? pack<uint32_t>(params, layout, context)
                                               : pack<uint16_t>(params, layout, context);
}

}  // namespace fracconv

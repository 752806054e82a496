// SimAM on the CPU: one sweep for a plane's sums, and a second, from cache, for the result.
//
// Contiguous: a thread takes whole planes, or blocks of them when planes are few. Tiny ones are
// transposed, to fill the vectors.
// Channels-last: a thread takes whole images, or a part of one when images are few.
// The sizes at which these ways take over from each other were set by hand.
#include "common/cpu/transpose.h"
#include "simam/cpu/channels.h"

namespace fracconv::FRACCONV_ISA {
namespace {

template <typename T>
void run_contiguous(const SimamParams& params) {
  constexpr int64_t kLargestKept = 1 << 16;  // Half-precision planes that fit L2 with a float copy.
  const int64_t pixels = params.input.pixels(), planes = params.input.size() / pixels;
  // Whole planes would leave the threads idle for over a quarter of the time.
  const bool uneven = 4 * planes < 3 * round_up(planes, thread_count());
  const bool split = uneven && pixels > kLongestBlock;
  const auto run = [&](const auto& pass) { split ? pass.by_blocks() : pass.by_planes(); };
  if (!params.grad_output.as<T>()) return run(Planes<T, false, false>(params));
  if constexpr (!kResultHoldsDirect<T>) {
    if (!split && pixels <= kLargestKept) return Planes<T, true, true>(params).by_planes();
  }
  run(Planes<T, true, kResultHoldsDirect<T>>(params));
}

// A plane of a few pixels would not fill its vectors. So many planes are transposed into one
// channels-last image, with a channel for each.
template <typename T>
void run_tiny_planes(const SimamParams& params) {
  using Real = RealOf<T>;
  constexpr int64_t kMostPlanes = 128, kCostPerPixel = 4, kUnit = kLanes<Real>;
  const int64_t pixels = params.input.pixels(), planes = params.input.size() / pixels;
  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  auto* stats = static_cast<PlaneStats<Real>*>(params.stats);
  const int64_t size = kMostPlanes * pixels, cost = kCostPerPixel * kUnit * pixels;
  share_out(ceil_div(planes, kUnit), cost, [&](int64_t begin, int64_t end) {
    const Scratch<Real> input(size), grad(size), result(size);
    const int64_t last = std::min(end * kUnit, planes);
    for (int64_t first = begin * kUnit; first < last; first += kMostPlanes) {
      const int64_t count = std::min(kMostPlanes, last - first), start = first * pixels;
      transpose_block<false>(x + start, pixels, input.data(), count, count, pixels);
      if (dy) transpose_block<false>(dy + start, pixels, grad.data(), count, count, pixels);
      const Image<Real> image{.x = input.data(),
                              .dy = dy ? grad.data() : nullptr,
                              .result = result.data(),
                              .stats = stats + first,
                              .pixels = pixels,
                              .channels = count};
      run_images(image, 1, 1, params.e_lambda);
      transpose_block<false>(result.data(), count, params.result.as<T>() + start, pixels, pixels,
                             count);
    }
  });
}

template <typename T>
void run_channels_last(const SimamParams& params) {
  constexpr int64_t kLeastElements = 2048;  // In a thread's part of an image.
  const Map& input = params.input;
  const Image<T> first{.x = input.as<T>(),
                       .dy = params.grad_output.as<T>(),
                       .result = params.result.as<T>(),
                       .stats = static_cast<PlaneStats<RealOf<T>>*>(params.stats),
                       .pixels = input.pixels(),
                       .channels = input.channels};
  // The images that are left over after equal shares are cut into parts, if that keeps more threads
  // busy. It wakes them twice.
  const int64_t threads = thread_count(), left_over = input.batch % threads;
  const bool cuts = worth_sharing(left_over * input.pixels(), input.channels / 2);
  const int64_t parts =
      cuts ? std::min({threads / left_over, input.image_size() / kLeastElements, input.pixels()})
           : 1;
  const int64_t whole = parts > 1 ? input.batch - left_over : input.batch;
  share_out(whole, input.image_size(), [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image)
      run_images(first.later(image), 1, 1, params.e_lambda);
  });
  if (parts > 1) run_images(first.later(whole), left_over, parts, params.e_lambda);
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::simam<fracconv::FRACCONV_ISA::kTarget>(const SimamParams& params, Context&) {
  using namespace FRACCONV_ISA;
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.input.channels_last) return run_channels_last<T>(params);
    constexpr int64_t kLargestTiny = 2 * kLanes<RealOf<T>> + 8;
    const bool tiny = params.input.pixels() <= kLargestTiny;
    tiny ? run_tiny_planes<T>(params) : run_contiguous<T>(params);
  });
}

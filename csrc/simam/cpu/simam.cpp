// SimAM on the CPU: one sweep for a plane's sums, and a second, from cache, for the result.
//
// Contiguous: a thread takes whole planes. Tiny ones are transposed, to fill the vectors.
// Channels-last: a thread takes whole images, or a part of one when images are few.
// The sizes at which these ways take over from each other were set by hand.
#include "common/cpu/transpose.h"
#include "simam/cpu/channels.h"

namespace fracconv::FRACCONV_ISA {
namespace {

template <typename T>
void run_contiguous(const SimamParams& params) {
  const int64_t pixels = params.input.pixels();
  auto* stats = static_cast<PlaneStats<RealOf<T>>*>(params.stats);
  parallel_for(params.input.size() / pixels, grain_for(pixels), [&](int64_t begin, int64_t end) {
    const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
    T* result = params.result.as<T>();
    for (int64_t plane = begin; dy && plane < end; ++plane) {
      const int64_t start = plane * pixels;
      Planes<T>::backward(x + start, dy + start, result + start, pixels, stats[plane]);
    }
    // Small planes are measured several at a time, so that one's divisions overlap the next's sums.
    constexpr int64_t kPixelsAtOnce = 1024;
    const int64_t at_once = ceil_div(kPixelsAtOnce, pixels);
    for (int64_t first = begin; !dy && first < end; first += at_once) {
      const int64_t last = std::min(first + at_once, end);
      for (int64_t plane = first; plane < last; ++plane) {
        stats[plane] = Planes<T>::measure(x + plane * pixels, pixels, params.e_lambda);
      }
      for (int64_t plane = first; plane < last; ++plane) {
        Planes<T>::apply(x + plane * pixels, result + plane * pixels, pixels, stats[plane],
                         at_once * pixels);
      }
    }
  });
}

// A plane of a few pixels would not fill its vectors. So many planes are transposed into one
// channels-last image, with a channel for each.
template <typename T>
void run_tiny_planes(const SimamParams& params) {
  using Real = RealOf<T>;
  constexpr int64_t kPlanes = 128, kCostPerPixel = 4;
  const int64_t pixels = params.input.pixels(), planes = params.input.size() / pixels;
  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  auto* stats = static_cast<PlaneStats<Real>*>(params.stats);
  const int64_t size = kPlanes * pixels, grain = grain_for(kCostPerPixel * size);
  parallel_for(ceil_div(planes, kPlanes), grain, [&](int64_t begin, int64_t end) {
    const Scratch<Real> input(size), grad(size), result(size);
    for (int64_t first = begin * kPlanes; first < std::min(end * kPlanes, planes);
         first += kPlanes) {
      const int64_t count = std::min(kPlanes, planes - first), start = first * pixels;
      transpose_block<false>(x + start, pixels, input.data(), count, count, pixels);
      if (dy) transpose_block<false>(dy + start, pixels, grad.data(), count, count, pixels);
      const Image<Real> image{.x = input.data(),
                              .dy = dy ? grad.data() : nullptr,
                              .result = result.data(),
                              .stats = stats + first,
                              .pixels = pixels,
                              .channels = count};
      run_image(image, 1, params.e_lambda);
      transpose_block<false>(result.data(), count, params.result.as<T>() + start, pixels, pixels,
                             count);
    }
  });
}

template <typename T>
void run_channels_last(const SimamParams& params) {
  constexpr int64_t kLeastElements = 32768, kLeastPixels = 16;  // In a thread's part of an image.
  const Map& input = params.input;
  const T* dy = params.grad_output.as<T>();
  auto* stats = static_cast<PlaneStats<RealOf<T>>*>(params.stats);
  const auto run = [&](int64_t index, int64_t parts) {
    const int64_t start = index * input.image_size();
    const Image<T> image{.x = input.as<T>() + start,
                         .dy = dy ? dy + start : nullptr,
                         .result = params.result.as<T>() + start,
                         .stats = stats + index * input.channels,
                         .pixels = input.pixels(),
                         .channels = input.channels};
    run_image(image, parts, params.e_lambda);
  };
  // The images that are left over after equal shares are cut into parts, one image after another,
  // if that keeps more threads busy.
  const int64_t threads = thread_count(), left_over = input.batch % threads;
  const int64_t parts =
      std::min({threads, input.image_size() / kLeastElements, input.pixels() / kLeastPixels});
  const int64_t whole = parts > left_over && parts > 1 ? input.batch - left_over : input.batch;
  parallel_for(whole, grain_for(input.image_size()), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) run(index, 1);
  });
  for (int64_t index = whole; index < input.batch; ++index) run(index, parts);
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

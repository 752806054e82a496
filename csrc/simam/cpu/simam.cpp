// SimAM on the CPU: one sweep for a plane's sums, and a second, from cache, for the result.
//
// Contiguous: a thread takes whole planes. Tiny ones are transposed, to fill the vectors.
// Channels-last: a thread takes whole images, or a span of an image's pixels when images are few.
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
    const int64_t at_once = ceil_div(1024, pixels);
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

template <typename T>
void run_tiny_planes(const SimamParams& params) {
  using Real = RealOf<T>;
  constexpr int64_t kPlanes = 128;
  const int64_t pixels = params.input.pixels(), planes = params.input.size() / pixels;
  const T *x = params.input.as<T>(), *dy = params.grad_output.as<T>();
  parallel_for(ceil_div(planes, kPlanes), grain_for(4 * kPlanes * pixels),
               [&](int64_t begin, int64_t end) {
                 const Scratch<Real> input(pixels * kPlanes), grad(pixels * kPlanes),
                     result(pixels * kPlanes);
                 for (int64_t first = begin * kPlanes; first < std::min(end * kPlanes, planes);
                      first += kPlanes) {
                   const int64_t count = std::min(kPlanes, planes - first), start = first * pixels;
                   transpose_block<false>(x + start, pixels, input.data(), count, count, pixels);
                   if (dy)
                     transpose_block<false>(dy + start, pixels, grad.data(), count, count, pixels);
                   const Image<Real> image{
                       input.data(),  dy ? grad.data() : nullptr,
                       result.data(), static_cast<PlaneStats<Real>*>(params.stats) + first,
                       pixels,        count};
                   run_image(image, 1, params.e_lambda);
                   transpose_block<false>(result.data(), count, params.result.as<T>() + start,
                                          pixels, pixels, count);
                 }
               });
}

template <typename T>
void run_channels_last(const SimamParams& params) {
  const Map& input = params.input;
  const auto run = [&](int64_t index, int64_t spans) {
    const int64_t start = index * input.image_size();
    const T* dy = params.grad_output.as<T>();
    const Image<T> image{input.as<T>() + start,
                         dy ? dy + start : nullptr,
                         params.result.as<T>() + start,
                         static_cast<PlaneStats<RealOf<T>>*>(params.stats) + index * input.channels,
                         input.pixels(),
                         input.channels};
    run_image(image, spans, params.e_lambda);
  };
  const int64_t threads = thread_count(),
                spans = std::min({threads, input.image_size() >> 15, input.pixels() / 16});
  const int64_t shared = input.batch % threads < spans && spans > 1 ? input.batch % threads : 0;
  parallel_for(input.batch - shared, grain_for(input.image_size()),
               [&](int64_t begin, int64_t end) {
                 for (int64_t index = begin; index < end; ++index) run(index, 1);
               });
  for (int64_t index = input.batch - shared; index < input.batch; ++index) run(index, spans);
}

}  // namespace
}  // namespace fracconv::FRACCONV_ISA

template <>
void fracconv::simam<fracconv::FRACCONV_ISA::kTarget>(const SimamParams& params, Context&) {
  using namespace FRACCONV_ISA;
  with_dtype(params.input.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.input.channels_last) return run_channels_last<T>(params);
    const bool tiny = params.input.pixels() <= 2 * kLanes<RealOf<T>> + 8;
    tiny ? run_tiny_planes<T>(params) : run_contiguous<T>(params);
  });
}

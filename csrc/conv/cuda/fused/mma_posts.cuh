// How the gradients' kernel (mma_gradients.cuh) walks through a map, and copies it.
//
// The map is cut into "bands" of four rows, and those into "posts": four pixels, one above the
// other. Posts are numbered along a band, and on through all bands and images.
#pragma once

#include "conv/cuda/fused/reach.cuh"

namespace fracconv {

constexpr int kBandRows = 4;

// One thread's post, and the 16 bytes of channels that it copies from each pixel.
template <typename T>
class Post {
 public:
  // `index` may lie before the first post or after the last, and `channel` past the map's. Then
  // the copies give zeros.
  __device__ __forceinline__ Post(const Map& map, int index, int channel)
      : map_(map), channels_(map.as<char>() + channel * sizeof(T)) {
    const int width = int(map.width), height = int(map.height);
    const int image_posts = (height + kBandRows - 1) / kBandRows * width;
    const int image = (index < 0 ? index - image_posts + 1 : index) / image_posts;  // Rounds down.
    const int rest = index - image * image_posts;
    x_ = rest % width, y_ = rest / width * kBandRows;
    top_pixel_ = (image * height + y_) * width + x_;
    pixel_count_ = channel < map.channels ? int(map.batch * map.pixels()) : 0;
    pin(channels_), pin(pixel_count_);
  }

  // Starts to copy the pixel that is `down` rows from the top of the post, or zeros if there is
  // none.
  __device__ __forceinline__ void copy(uint32_t target, int down) const {
    const bool real = within(top_pixel_, pixel_count_) && within(y_ + down, int(map_.height));
    const uint32_t pixel = top_pixel_ + uint32_t(down) * uint32_t(map_.width);
    const uint32_t pitch = uint32_t(map_.channels) * uint32_t{sizeof(T)};
    copy_async_or_zeros(real, target, channels_ + uint64_t{pitch} * pixel);
  }

  __device__ __forceinline__ void advance(int posts) {
    const int width = int(map_.width), height = int(map_.height);
    x_ += posts, top_pixel_ += posts;
#pragma unroll 1
    for (; x_ >= width; x_ -= width) {
      const int rows = smaller(int{kBandRows}, height - y_);  // An image's last band may be short.
      top_pixel_ += (rows - 1) * width;
      y_ = y_ + rows == height ? 0 : y_ + rows;
    }
  }

 private:
  const Map& map_;
  const char* channels_;  // Of the map's first pixel.
  int x_, y_, top_pixel_, pixel_count_;
};

}  // namespace fracconv

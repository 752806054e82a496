// What a kernel gets from its binding. Kernels see pointers and sizes, never a torch header.
#pragma once

#include <cstddef>

#include "common/scalar.h"

namespace fracconv {

// Each kernel is a function template, specialised once for every target that it is built for.
enum class Target { baseline, avx2, avx512, cuda };

// A dense (N, C, H, W) tensor. `data` is null for an optional one that is absent.
struct Map {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch = 0, channels = 0, height = 0, width = 0;
  bool channels_last = false;

  FRACCONV_INLINE int64_t pixels() const { return height * width; }
  FRACCONV_INLINE int64_t image_size() const { return channels * pixels(); }
  FRACCONV_INLINE int64_t size() const { return batch * image_size(); }
  FRACCONV_INLINE int64_t channel_stride() const { return channels_last ? 1 : pixels(); }
  FRACCONV_INLINE int64_t pixel_stride() const { return channels_last ? channels : 1; }
  FRACCONV_INLINE int64_t index(int64_t image, int64_t channel, int64_t pixel) const {
    return image * image_size() + channel * channel_stride() + pixel * pixel_stride();
  }
  template <typename T>
  FRACCONV_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

// The stream and the allocator of one call. The CPU kernels need neither.
class Context {
 public:
  void* stream = nullptr;

  // Uninitialised memory on the call's device, good for all work queued during the call.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * int64_t{sizeof(T)}));
  }

 protected:
  ~Context() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

}  // namespace fracconv

// One thread's share of a slab: where it lies, and how it is loaded, swept and stored.
#pragma once

#include "simam/cuda/tiling.cuh"

namespace fracconv {

// What a pack holds.
enum class Packing {
  pixels,       // 16 bytes of one plane of a contiguous tensor.
  channels,     // 16 bytes of one pixel of a channels-last tensor.
  one_channel,  // One element of it, where the channels do not divide into 16 bytes.
};

template <typename T, Packing kPacking>
constexpr int kElementsPerPack = kPacking == Packing::one_channel ? 1 : kPackWidth<T>;

template <typename T, Packing kPacking>
constexpr int kPlanesPerPack = kPacking == Packing::channels ? kPackWidth<T> : 1;

template <typename T, int kInputs>
struct Tensors {
  const T* inputs[kInputs];  // x, then in the backward pass its output's gradient.
  T* result;
  int64_t channels, pixels;
};

// A thread's place in a launch.
struct Seat {
  int64_t slab;
  int piece;
  int row, column;  // Within its team.

  __device__ __forceinline__ static Seat of(const Tiling& tiling, bool last_to_first) {
    const int64_t block = last_to_first ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    int64_t team = (block * blockDim.x + threadIdx.x) >> tiling.team_bits;
    const int piece = tiling.pieces > 1 ? int(pop_digit(team, tiling.pieces)) : 0;
    const int member = threadIdx.x & (tiling.team().size - 1);
    return {.slab = tiling.first_slab + team,
            .piece = piece,
            .row = member >> tiling.column_bits,
            .column = member & (tiling.columns() - 1)};
  }
};

// A thread holds tiling.steps packs at a time, which is a round. Only a slab that is read twice has
// more than one round. No thread touches another's packs, so nothing here needs a barrier.
//
// Packs lie on 16-byte boundaries, and a contiguous plane need not. The few elements before its
// first pack and after its last are loose: the first piece takes them one by one, from memory.
template <typename T, Packing kPacking, int kInputs>
class Share {
 public:
  using Real = RealOf<T>;
  static constexpr bool kChannelsLast = kPacking != Packing::pixels;
  static constexpr int kWidth = kElementsPerPack<T, kPacking>,
                       kPlanes = kPlanesPerPack<T, kPacking>;
  using Packed = Pack<T, kWidth>;

  int64_t first_plane;
  bool exists;  // A team may reach past the last channel, and a block past the last slab.

  __device__ __forceinline__ Share(const Tensors<T, kInputs>& tensors, const Tiling& tiling,
                                   const Seat& seat)
      : tensors_(tensors), steps_(tiling.steps), team_rows_(1 << tiling.row_bits()) {
    int64_t rows, row_size, first_pack;
    if constexpr (kChannelsLast) {
      int64_t image = seat.slab;
      const int64_t slab_in_image = pop_digit(image, tiling.slabs_per_image);
      const int64_t channel = (slab_in_image * tiling.columns() + seat.column) * kWidth;
      first_plane = image * tensors.channels + channel;
      exists = channel < tensors.channels;
      first_pack = origin_ = image * tensors.channels * tensors.pixels + channel;
      rows = tensors.pixels, row_size = tensors.channels;
    } else {
      first_plane = seat.slab, exists = true;
      origin_ = seat.slab * tensors.pixels;
      loose_before_ = int(smaller<int64_t>(-origin_ & (kWidth - 1), tensors.pixels));
      first_pack = origin_ + loose_before_;
      rows = uint64_t(tensors.pixels - loose_before_) / kWidth, row_size = kWidth;
      loose_ = seat.piece == 0 ? int(tensors.pixels - rows * kWidth) : 0;
      first_loose_ = seat.row;
    }
    exists &= seat.slab < tiling.end_slab;
    if (!exists) rows = 0, loose_ = 0;

    const int64_t piece_start = seat.piece * tiling.piece_rows;
    const int64_t rows_ahead = smaller(rows - piece_start, tiling.piece_rows) - seat.row;
    packs_left_ = rows_ahead > 0 ? int((rows_ahead - 1) >> tiling.row_bits()) + 1 : 0;
    offset_ = first_pack + (piece_start + seat.row) * row_size;
    stride_ = team_rows_ * row_size;
  }

  // The first element of each plane.
  __device__ __forceinline__ void load_origins(Real (&origins)[kPlanes]) const {
    using Origins = Pack<T, kPlanes>;
    const Origins pack = exists ? Origins::at(tensors_.inputs[0] + origin_) : Origins{};
#pragma unroll
    for (int p = 0; p < kPlanes; ++p) origins[p] = pack[p];
  }

  // Puts all of a round's loads in flight at once.
  __device__ __forceinline__ void start_loading() {
    int64_t offset = offset_;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      first_.of[input] = packs() ? Packed::at(tensors_.inputs[input] + offset) : Packed{};
    }
#pragma unroll 2
    for (int step = 1; step < packs(); ++step) {
      offset += stride_;
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        start_copy<sizeof(Packed)>(&stashed(step, input), tensors_.inputs[input] + offset);
      }
    }
  }

  __device__ __forceinline__ void finish_loading() const {
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Starts to load the next round, if there is one.
  __device__ __forceinline__ bool next_round() {
    if (packs_left_ <= steps_) return false;
    packs_left_ -= steps_, offset_ += steps_ * stride_, loose_ = 0;
    start_loading();
    return true;
  }

  // How many elements of each of its planes the thread has in this round.
  __device__ __forceinline__ int count() const {
    int count = packs() * (kWidth / kPlanes);
    each_loose([&](int64_t) { ++count; });
    return count;
  }

  // Calls `use(p, x)`, or `use(p, x, gradient)`, for each element of the round. p is its plane.
  template <typename Use>
  __device__ __forceinline__ void sweep(Use use) const {
    each_step([&](const Packs& packs) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) call(use, packs, i);
    });
    each_loose([&](int64_t index) { call(use, index); });
  }

  // The same, and stores what `formula` returns in the element's place in the result.
  template <typename Formula>
  __device__ __forceinline__ void write(Formula formula) const {
    T* target = tensors_.result + offset_;
    each_step([&](const Packs& packs) {
      Real values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = call(formula, packs, i);
      Packed::at(target) = Packed::from(values);
      target += stride_;
    });
    each_loose([&](int64_t index) { tensors_.result[index] = narrow<T>(call(formula, index)); });
  }

 private:
  struct Packs {
    Packed of[kInputs];
  };

  __device__ __forceinline__ int packs() const { return smaller(packs_left_, steps_); }

  __device__ __forceinline__ Packed& stashed(int step, int input) const {
    return shared_memory<Packed>()[((step - 1) * kInputs + input) * blockDim.x + threadIdx.x];
  }

  template <typename Body>
  __device__ __forceinline__ void each_step(Body body) const {
    Packs current = first_;
#pragma unroll 1
    for (int step = 1; step <= packs(); ++step) {
      body(current);
      if (step == packs()) break;
#pragma unroll
      for (int input = 0; input < kInputs; ++input) current.of[input] = stashed(step, input);
    }
  }

  // Calls `body` with the index in the tensor of each of the thread's loose elements.
  template <typename Body>
  __device__ __forceinline__ void each_loose(Body body) const {
    if constexpr (!kChannelsLast) {
#pragma unroll 1
      for (int i = first_loose_; i < loose_; i += team_rows_) {
        body(origin_ + (i < loose_before_ ? i : tensors_.pixels - loose_ + i));
      }
    }
  }

  template <typename Use>
  __device__ __forceinline__ static auto call(Use use, const Packs& packs, int i) {
    if constexpr (kInputs == 1) {
      return use(i % kPlanes, packs.of[0][i]);
    } else {
      return use(i % kPlanes, packs.of[0][i], packs.of[1][i]);
    }
  }

  template <typename Use>
  __device__ __forceinline__ auto call(Use use, int64_t index) const {
    if constexpr (kInputs == 1) {
      return use(0, widen(tensors_.inputs[0][index]));
    } else {
      return use(0, widen(tensors_.inputs[0][index]), widen(tensors_.inputs[1][index]));
    }
  }

  const Tensors<T, kInputs> tensors_;
  const int steps_, team_rows_;
  int64_t origin_;           // The index of the first plane's first element.
  int64_t offset_, stride_;  // Of the round's first pack, and from one to the next, in elements.
  int packs_left_;           // In this round and the later ones.
  int loose_ = 0, loose_before_ = 0, first_loose_ = 0;
  Packs first_;
};

}  // namespace fracconv

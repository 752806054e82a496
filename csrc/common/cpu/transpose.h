// Moving numbers between the lanes of vectors and the rows of memory.
#pragma once

#include <algorithm>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

// Seen as pieces of kBlock lanes, exchanges the odd pieces of a with the even pieces of b.
template <int kBlock, typename Real, size_t... kLane>
FRACCONV_INLINE void swap_blocks(Vec<Real>& a, Vec<Real>& b, std::index_sequence<kLane...>) {
  constexpr int lanes = kLanes<Real>;
#ifdef __clang__
  const Raw<Real> low =
      __builtin_shufflevector(a.raw, b.raw, (kLane & kBlock ? kLane + lanes - kBlock : kLane)...);
  b = __builtin_shufflevector(a.raw, b.raw, (kLane & kBlock ? kLane + lanes : kLane + kBlock)...);
#else
  using Indices = decltype(Mask<Real>::raw);
  const Raw<Real> low = __builtin_shuffle(
      a.raw, b.raw, Indices{(kLane & kBlock ? kLane + lanes - kBlock : kLane)...});
  b = __builtin_shuffle(a.raw, b.raw,
                        Indices{(kLane & kBlock ? kLane + lanes : kLane + kBlock)...});
#endif
  a = low;
}

// Transposes a square of vectors in registers: its upper right and lower left quarters change
// places, and then the same is done within every quarter.
template <typename Real, int kBlock = kLanes<Real> / 2>
FRACCONV_INLINE void transpose(Vec<Real>* rows) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<Real>; ++row) {
    if (row & kBlock) continue;
    swap_blocks<kBlock>(rows[row], rows[row + kBlock], std::make_index_sequence<kLanes<Real>>{});
  }
  if constexpr (kBlock > 1) transpose<Real, kBlock / 2>(rows);
}

// target_of(column)[row] = source[row][column]. With kPad, each target is filled up with zeros to a
// whole vector.
template <bool kPad, typename From, typename TargetOf>
void transpose_into(const From* source, int64_t source_pitch, TargetOf target_of, int64_t rows,
                    int64_t columns) {
  using Real = RealOf<From>;
  constexpr int lanes = kLanes<Real>;
  each_vector<Real>(rows, [&](int64_t row, auto row_part) {
    each_vector<Real>(columns, [&](int64_t column, auto column_part) {
      Vec<Real> block[lanes];
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        block[i] = Real(0);
        if (covers(row_part, i))
          block[i] = load(source + (row + i) * source_pitch + column, column_part);
      }
      transpose<Real>(block);
#pragma GCC unroll 16
      for (int i = 0; i < lanes; ++i) {
        if (!covers(column_part, i)) break;
        auto* address = target_of(column + i) + row;
        kPad ? store(address, block[i]) : store(address, block[i], row_part);
      }
    });
  });
}

// target[column][row] = source[row][column].
template <bool kPad, typename From, typename To>
void transpose_block(const From* source, int64_t source_pitch, To* target, int64_t target_pitch,
                     int64_t rows, int64_t columns) {
  const auto target_of = [=](int64_t column)
                             FRACCONV_LAMBDA { return target + column * target_pitch; };
  transpose_into<kPad>(source, source_pitch, target_of, rows, columns);
}

// The layouts that copy_lanes converts between. Items are pixels, say, and lanes their channels:
//   tensor[lane lane_stride + item item_stride]    where one of the two strides is 1
//   buffer[item buffer_pitch + lane]               with zeros after the lanes, to a whole vector
struct LaneLayout {
  int64_t lanes, items;
  int64_t lane_stride, item_stride, buffer_pitch;
};

// From the tensor to the buffer if kReads, and otherwise back.
template <bool kReads, typename T, typename Real>
void copy_lanes(T* tensor, Real* buffer, const LaneLayout layout) {
  const int64_t lanes = layout.lanes, pitch = layout.buffer_pitch;
  if (layout.lane_stride == 1) {
    for (int64_t item = 0; item < layout.items; ++item) {
      each_vector<Real>(lanes, [&](int64_t lane, auto part) {
        kReads ? store(buffer + lane, load(tensor + lane, part))
               : store(tensor + lane, load(buffer + lane), part);
      });
      tensor += layout.item_stride, buffer += pitch;
    }
  } else if constexpr (kReads) {
    transpose_block<true>(tensor, layout.lane_stride, buffer, pitch, lanes, layout.items);
  } else {
    // One vector of lanes at a time, so that only a few places in the tensor are being written.
    for (int64_t lane = 0; lane < lanes; lane += kLanes<Real>) {
      transpose_block<false>(buffer + lane, pitch, tensor + lane * layout.lane_stride,
                             layout.lane_stride, layout.items,
                             std::min<int64_t>(lanes - lane, kLanes<Real>));
    }
  }
}

}  // namespace fracconv::FRACCONV_ISA

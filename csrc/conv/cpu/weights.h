// Weights on the CPU: from taps to the plans' samples, and their gradient back again.
//
// They are packed anew on every call. A cache could go stale unnoticed.
#pragma once

#include "conv/conv.h"
#include "conv/cpu/cancellation.h"
#include "conv/cpu/plan.h"
#include "conv/cpu/staging.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
struct Term {
  const Real* source;
  Real scale;
};

template <int kCount, typename Real>
FRACCONV_INLINE void combine_few(Real* target, int64_t length, const Term<Real>* terms,
                                 bool accumulate) {
  const Real* sources[kCount];
  Vec<Real> scales[kCount];
  for (int i = 0; i < kCount; ++i) sources[i] = terms[i].source, scales[i] = terms[i].scale;
  for (int64_t offset = 0; offset < length; offset += kLanes<Real>) {
    Vec<Real> sum = scales[0] * load(sources[0] + offset);
    for (int i = 1; i < kCount; ++i) sum += scales[i] * load(sources[i] + offset);
    store(target + offset, accumulate ? sum + load(target + offset) : sum);
  }
}

template <typename Real>
FRACCONV_INLINE void add_to(Real* target, const Real* source, int64_t length, Real scale = 1) {
  const Term<Real> term{source, scale};
  combine_few<1>(target, length, &term, true);
}

// target = the sum of the scaled terms, over a whole number of vectors.
template <typename Real>
FRACCONV_INLINE void combine(Real* target, int64_t length, const Term<Real>* terms, int64_t count) {
  if (count == 0) std::fill_n(target, length, Real(0));
  if (count % 4 == 1) combine_few<1>(target, length, terms, false);
  if (count % 4 == 2) combine_few<2>(target, length, terms, false);
  if (count % 4 == 3) combine_few<3>(target, length, terms, false);
  for (int64_t done = count % 4; done < count; done += 4)
    combine_few<4>(target, length, terms + done, done > 0);
}

// out(i, j) = the sum over a and b of along_y(i, a) along_x(j, b) in(a, b), for runs of `length`.
template <typename Real, typename In, typename Out>
void mix(const Matrix& along_y, const Matrix& along_x, int64_t length, In in, Out out) {
  constexpr int64_t kChunk = 512;
  const Scratch<Real> half_mixed(along_x.columns * kChunk);
  const Scratch<Term<Real>> terms(std::max(along_y.columns, along_x.columns));
  const auto apply = [&](const Matrix& matrix, int64_t row, Real* target, int64_t count,
                         auto source) {
    int64_t used = 0;
    for (int64_t column = 0; column < matrix.columns; ++column) {
      if (matrix(row, column) != 0) terms[used++] = {source(column), Real(matrix(row, column))};
    }
    combine(target, count, terms.data(), used);
  };
  for (int64_t first = 0; first < length; first += kChunk) {
    const int64_t count = std::min(kChunk, length - first);
    for (int64_t i = 0; i < along_y.rows; ++i) {
      for (int64_t b = 0; b < along_x.columns; ++b) {
        apply(along_y, i, &half_mixed[b * kChunk], count,
              [&](int64_t a) { return in(a, b) + first; });
      }
      for (int64_t j = 0; j < along_x.rows; ++j) {
        apply(along_x, j, out(i, j) + first, count,
              [&](int64_t b) { return &half_mixed[b * kChunk]; });
      }
    }
  }
}

// A block of the weight seen as (tap, row, lane): lanes and rows are its two channel axes, in
// either order. Lanes are padded with zeros to `width`.
struct WeightBlock {
  int64_t first;  // The index in the weight of tap, row and lane 0.
  int64_t rows, row_stride, lanes, lane_stride, width;

  int64_t run() const { return rows * width; }

  template <typename Real>
  void read(const Map& weight, Real* block) const {
    if (lanes < width) std::fill_n(block, weight.pixels() * run(), Real(0));
    copy<true>(weight, block);
  }
  template <typename Real>
  void write(const Map& weight, Real* block) const {
    copy<false>(weight, block);
  }

 private:
  // In a dense weight, one of lanes, rows and taps is contiguous. Vectors run along that one.
  template <bool kReads, typename Real>
  void copy(const Map& weight, Real* block) const {
    with_real_dtype<Real>(weight.dtype, [&](auto element) {
      auto* outer = weight.as<decltype(element)>() + first;
      const int64_t taps = weight.pixels(), tap_stride = weight.pixel_stride();
      if (row_stride == 1 && lane_stride != 1) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          copy_lanes<kReads>(outer + tap * tap_stride, lane_stride, 1, block + tap * run(), width,
                             lanes, rows);
        }
        return;
      }
      if (kReads && tap_stride == 1 && row_stride == taps && rows > 1) {
        // A lane's rows and taps are one run, so squares need not stop at the end of a row.
        const Scratch<Real*> targets(rows * taps);
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t tap = 0; tap < taps; ++tap)
            targets[row * taps + tap] = block + tap * run() + row * width;
        }
        const auto target_of = [table = targets.data()](int64_t i)
                                   FRACCONV_LAMBDA { return table[i]; };
        return transpose_into<true>(outer, lane_stride, target_of, lanes, rows * taps);
      }
      for (int64_t row = 0; row < rows; ++row) {
        copy_lanes<kReads>(outer + row * row_stride, lane_stride, tap_stride, block + row * width,
                           run(), lanes, taps);
      }
    });
  }
};

// One thread's share of the field's gradient, by axis.
struct FieldGradient {
  double values[2] = {};
  Cancellation cancellation[2];

  void operator+=(const FieldGradient& other) {
    for (int axis = 0; axis < 2; ++axis)
      values[axis] += other.values[axis], cancellation[axis] += other.cancellation[axis];
  }
};

struct Plans {
  AxisPlan y, x;

  int64_t points() const { return y.points() * x.points(); }
  int64_t slots() const { return int64_t{y.slots()} * x.slots(); }

  bool uses_winograd() const { return y.winograd || x.winograd; }
  bool keeps_taps() const { return y.mixing.is_identity() && x.mixing.is_identity(); }

  // `sample(i, j)` is where the run of sample (i, j) goes. Without Winograd they must be adjacent.
  template <typename Real, typename Sample>
  void pack(const Map& weight, const WeightBlock& block, Sample sample) const {
    if (keeps_taps()) return block.read(weight, sample(0, 0));
    const Scratch<Real> taps(weight.pixels() * block.run());
    block.read(weight, taps.data());
    mix<Real>(y.mixing, x.mixing, block.run(), tap_in(taps.data(), block), sample);
  }

  // Adds the gradient of the samples' weights to that of the block's taps, and to that of the
  // field along any axis that is folded.
  template <typename Real, typename Sample>
  Cancellation unpack(const Map& weight, const WeightBlock& block, Sample sample, Real* grad_taps,
                      FieldGradient* field) const {
    const int64_t size = weight.pixels() * block.run();
    const Scratch<Real> mixed(size), taps(field ? size : 0);
    Matrix squares(uses_winograd() ? y.mixing.rows : 0, x.mixing.rows);
    for (int64_t i = 0; i < squares.rows; ++i) {
      for (int64_t j = 0; j < squares.columns; ++j)
        squares(i, j) = long_dot(sample(i, j), sample(i, j), block.run());
    }
    const auto mix_back = [&](const Matrix& along_y, const Matrix& along_x) {
      mix<Real>(along_y.transposed(), along_x.transposed(), block.run(), sample,
                tap_in(mixed.data(), block));
      Cancellation found;
      if (!uses_winograd()) return found;
      for (int64_t i = 0; i < squares.rows; ++i) {
        for (int64_t j = 0; j < squares.columns; ++j)
          found.terms += squares(i, j) * along_y.sum_of_squares(i) * along_x.sum_of_squares(j);
      }
      found.results = long_dot(mixed.data(), mixed.data(), size);
      return found;
    };
    Cancellation of_taps;
    if (!keeps_taps() && (grad_taps || uses_winograd())) of_taps = mix_back(y.mixing, x.mixing);
    if (grad_taps) add_to(grad_taps, keeps_taps() ? sample(0, 0) : mixed.data(), size);
    if (!field || (y.interpolates && x.interpolates)) return of_taps;
    block.read(weight, taps.data());
    for (int axis = 0; axis < 2; ++axis) {
      if ((axis ? x : y).interpolates) continue;
      field->cancellation[axis] +=
          axis ? mix_back(y.mixing, x.mixing_slope) : mix_back(y.mixing_slope, x.mixing);
      // A slope is a difference of neighbours, which on a smooth map cancels by any method. It is
      // only promised to be accurate beside the neighbours themselves.
      field->cancellation[axis].results += of_taps.results;
      field->values[axis] += long_dot(taps.data(), mixed.data(), size);
    }
    return of_taps;
  }

  // In pieces, which keeps its precision and lets the processor work on several at once.
  template <typename Real>
  static double long_dot(const Real* a, const Real* b, int64_t length) {
    constexpr int64_t kPiece = 16 * kLanes<Real>;
    double sum = 0;
    for (int64_t first = 0; first < length; first += kPiece)
      sum += dot(a + first, b + first, std::min(kPiece, length - first)).sum();
    return sum;
  }

  template <typename Real>
  static FRACCONV_INLINE Vec<Real> dot(const Real* a, const Real* b, int64_t length) {
    Vec<Real> sum = Real(0);
    for (int64_t i = 0; i < length; i += kLanes<Real>) sum += load(a + i) * load(b + i);
    return sum;
  }

 private:
  template <typename Real>
  auto tap_in(Real* taps, const WeightBlock& block) const {
    return [taps, run = block.run(), width = x.mixing.columns](int64_t a, int64_t b) {
      return taps + (a * width + b) * run;
    };
  }
};

// Adds up the threads' partial gradients in a fixed order, and stores the totals. `grad_taps` is
// (parts, blocks, block_size), and `block_at` gives WeightBlocks.
template <typename Real, typename BlockAt>
void write_gradients(const ConvParams& params, Real* grad_taps, int64_t parts, int64_t blocks,
                     int64_t block_size, const FieldGradient& field, BlockAt block_at) {
  if (params.grad_field) std::copy_n(field.values, 2, params.grad_field);
  if (!params.grad_weight.data) return;
  parallel_for(blocks, grain_for(block_size), [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      Real* total = grad_taps + block * block_size;
      for (int64_t part = 1; part < parts; ++part)
        add_to(total, total + part * blocks * block_size, block_size);
      block_at(block).write(params.grad_weight, total);
    }
  });
}

template <typename Real>
void read_bias(const ConvParams& params, int64_t first, int64_t count, Real* target) {
  for (int64_t i = 0; params.bias && i < count; ++i) {
    target[i] = load_as<Real>(params.bias, params.weight.dtype, first + i);
  }
}

}  // namespace fracconv::FRACCONV_ISA

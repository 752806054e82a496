// One tile of the CPU convolution: pixels to samples, products to outputs, and both transposes.
#pragma once

#include <array>

#include "conv/cpu_weights.h"

namespace fracconv::FRACCONV_ISA {

// Winograd's transforms along one axis. kIn values become kOut.
template <typename Real>
struct Winograd {
  using V = Vec<Real>;
  static constexpr Real a = kNearPoint, b = kFarPoint, aa = a * a, bb = b * b;

  struct Input {
    static constexpr int kIn = 6, kOut = 6;
    static FRACCONV_INLINE std::array<V, 6> apply(const V* d) {
      const V near_even = d[4] - d[2] * bb, near_odd = d[3] - d[1] * bb;
      const V far_even = d[4] - d[2] * aa, far_odd = d[3] - d[1] * aa;
      return {d[4] - d[2] * (aa + bb) + d[0] * (aa * bb),
              near_even + near_odd * a,
              near_even - near_odd * a,
              far_even + far_odd * b,
              far_even - far_odd * b,
              d[5] - d[3] * (aa + bb) + d[1] * (aa * bb)};
    }
  };
  struct InputTransposed {
    static constexpr int kIn = 6, kOut = 6;
    static FRACCONV_INLINE std::array<V, 6> apply(const V* t) {
      const V near_even = t[1] + t[2], near_odd = (t[1] - t[2]) * a;
      const V far_even = t[3] + t[4], far_odd = (t[3] - t[4]) * b;
      return {t[0] * (aa * bb),
              t[5] * (aa * bb) - near_odd * bb - far_odd * aa,
              t[0] * -(aa + bb) - near_even * bb - far_even * aa,
              near_odd + far_odd - t[5] * (aa + bb),
              t[0] + near_even + far_even,
              t[5]};
    }
  };
  struct Output {
    static constexpr int kIn = 6, kOut = 4;
    static FRACCONV_INLINE std::array<V, 4> apply(const V* m) {
      const V near_even = m[1] + m[2], near_odd = m[1] - m[2];
      const V far_even = m[3] + m[4], far_odd = m[3] - m[4];
      return {m[0] + near_even + far_even, near_odd * a + far_odd * b,
              near_even * aa + far_even * bb, m[5] + near_odd * (aa * a) + far_odd * (bb * b)};
    }
  };
  struct OutputTransposed {
    static constexpr int kIn = 4, kOut = 6;
    static FRACCONV_INLINE std::array<V, 6> apply(const V* y) {
      const V near_even = y[0] + y[2] * aa, near_odd = y[1] + y[3] * aa;
      const V far_even = y[0] + y[2] * bb, far_odd = y[1] + y[3] * bb;
      return {y[0],
              near_even + near_odd * a,
              near_even - near_odd * a,
              far_even + far_odd * b,
              far_even - far_odd * b,
              y[3]};
    }
  };
  struct Identity {
    static constexpr int kIn = 1, kOut = 1;
    static FRACCONV_INLINE std::array<V, 1> apply(const V* value) { return {value[0]}; }
  };
};

// Applies a transform to the runs at `in(0)`, `in(1)`, ..., in place or not, and adds any `bias`.
template <typename Transform, typename Real, typename In, typename Out>
FRACCONV_INLINE void transform(int64_t length, In in, Out out, const Real* bias = nullptr) {
  const Real* sources[Transform::kIn];
  Real* targets[Transform::kOut];
  for (int i = 0; i < Transform::kIn; ++i) sources[i] = in(i);
  for (int i = 0; i < Transform::kOut; ++i) targets[i] = out(i);
  for (int64_t offset = 0; offset < length; offset += kLanes<Real>) {
    Vec<Real> values[Transform::kIn];
    for (int i = 0; i < Transform::kIn; ++i) values[i] = load(sources[i] + offset);
    const auto results = Transform::apply(values);
    for (int i = 0; i < Transform::kOut; ++i) {
      store(targets[i] + offset, bias ? results[i] + load(bias + offset) : results[i]);
    }
  }
}

struct Tile {
  int64_t image;
  int y, x;
};

// The tiles that are multiplied together, in order of x. A tap that falls off the map for the tiles
// near one side then gives zeros in a run of rows at one end, which the products leave out.
class TileBlock {
 public:
  static constexpr int kMostTiles = 96;
  struct Rows {
    int64_t first, count;
  };

  explicit TileBlock(const Plans& plans)
      : y_(plans.y), x_(plans.x), y_rows_(y_.count()), x_rows_(x_.count()) {}

  // Tiles are numbered along x, then y, then the images.
  void select(int64_t first, int64_t count) {
    const int64_t across = x_.tiles(), down = y_.tiles();
    size_ = 0;
    const auto add_columns = [&](int64_t begin, int64_t end) {
      for (int64_t offset = begin; offset < end; ++offset) {
        const int x = int((first + offset) % across);
        const int64_t row = (first + offset) / across;
        Tile tile{row / down, int(row % down), x};
        for (int64_t index = offset; index < count; index += across) {
          tiles_[size_++] = tile;
          if (++tile.y == down) tile.y = 0, ++tile.image;
        }
      }
    };
    const int64_t columns = std::min(across, count),
                  to_edge = std::min(across - first % across, columns);
    add_columns(to_edge, columns), add_columns(0, to_edge);
    find_rows(y_, &Tile::y, y_rows_), find_rows(x_, &Tile::x, x_rows_);
  }

  int64_t size() const { return size_; }
  Tile operator[](int64_t index) const { return tiles_[index]; }

  // Outside these rows, the samples in `slot` are zero.
  Rows rows_of(int64_t slot) const {
    const Rows y = y_rows_[slot / x_.slots()], x = x_rows_[slot % x_.slots()];
    const int64_t first = std::max(y.first, x.first);
    return {first, std::max<int64_t>(std::min(y.first + y.count, x.first + x.count) - first, 0)};
  }

 private:
  void find_rows(const AxisPlan& plan, int Tile::* position, std::vector<Rows>& rows) const {
    for (int slot = 0; slot < plan.slots(); ++slot) {
      const auto is_outside = [&](int64_t row) {
        const int centre = tiles_[row].*position * plan.step;
        const int* offset = plan.samples[slot].offset;
        return !plan.winograd && unsigned(centre + offset[0]) >= unsigned(plan.side) &&
               unsigned(centre + offset[1]) >= unsigned(plan.side);
      };
      int64_t first = 0, end = size_;
      while (first < end && is_outside(first)) ++first;
      while (first < end && is_outside(end - 1)) --end;
      rows[slot] = {first, end - first};
    }
  }

  const AxisPlan &y_, &x_;
  std::vector<Rows> y_rows_, x_rows_;
  int64_t size_ = 0;
  Tile tiles_[kMostTiles];
};

// A tile's samples are runs of channels stored as (point, slot), and its products as (point).
template <typename Real>
class Tiles {
  using W = Winograd<Real>;

 public:
  Tiles(const Plans& plans, int64_t longest_run)
      : y_(plans.y), x_(plans.x), zeros_(longest_run), unused_(longest_run) {}

  static int64_t sample_index(const Plans& plans, int64_t i, int64_t j) {
    return sample_index(plans.y, plans.x, i, j);
  }

  void gather(const Real* image, int64_t pitch, Tile tile, Real* samples, int64_t length) const {
    const auto sample = [&](int i, int j) { return samples + sample_index(y_, x_, i, j) * length; };
    // A sample that is just a pixel is not copied if a transform is about to read it.
    const auto fetch = [&](int i, int j) -> const Real* {
      Term<Real> terms[4];
      int count = 0;
      each_corner(tile, i, j, false, [&](int64_t pixel, double weight, double, double) {
        terms[count++] = {image + pixel * pitch, Real(weight)};
      });
      if (y_.winograd || x_.winograd) {
        if (count == 0) return zeros_.data();
        if (count == 1 && terms[0].scale == 1) return terms[0].source;
      }
      combine(sample(i, j), length, terms, count);
      return sample(i, j);
    };
    if (y_.winograd || x_.winograd)
      return along_both<typename W::Input>(y_.count(), x_.count(), length, fetch, sample, sample);
    for (int i = 0; i < y_.count(); ++i) {
      for (int j = 0; j < x_.count(); ++j) fetch(i, j);
    }
  }

  // The transpose of gather, added to `grad_image`, and the interpolated axes' share of the
  // field's gradient, for which `image` is the input. Either may be null. Overwrites `samples`.
  void scatter(Real* samples, int64_t length, Tile tile, Real* grad_image, int64_t grad_pitch,
               const Real* image, int64_t pitch, double* grad_field) const {
    const auto sample = [&](int i, int j) { return samples + sample_index(y_, x_, i, j) * length; };
    if (y_.winograd || x_.winograd) {
      along_both<typename W::InputTransposed>(y_.count(), x_.count(), length, sample, sample,
                                              sample);
    }
    for (int i = 0; i < y_.count(); ++i) {
      for (int j = 0; j < x_.count(); ++j) {
        const Real* grad = sample(i, j);
        each_corner(tile, i, j, grad_field,
                    [&](int64_t pixel, double weight, double by_y, double by_x) {
                      if (grad_image && weight != 0)
                        add_to(grad_image + pixel * grad_pitch, grad, length, Real(weight));
                      if (!grad_field || (by_y == 0 && by_x == 0)) return;
                      const double dot = Plans::dot(grad, image + pixel * pitch, length);
                      grad_field[0] += by_y * dot, grad_field[1] += by_x * dot;
                    });
      }
    }
  }

  // Overwrites `products`.
  void write_outputs(Real* products, int64_t length, Tile tile, const Real* bias, Real* image,
                     int64_t pitch) const {
    const auto product = [&](int i, int j) { return products + (i * x_.points() + j) * length; };
    const auto output = [&](int i, int j) {
      return output_at(image, pitch, tile, i, j, unused_.data());
    };
    along_both<typename W::Output>(y_.points(), x_.points(), length, product, product, output,
                                   bias);
  }

  void read_output_gradient(const Real* image, int64_t pitch, Tile tile, Real* products,
                            int64_t length) const {
    const auto product = [&](int i, int j) { return products + (i * x_.points() + j) * length; };
    const auto output = [&](int i, int j) {
      return output_at<const Real>(image, pitch, tile, i, j, zeros_.data());
    };
    along_both<typename W::OutputTransposed>(y_.outputs_per_tile(), x_.outputs_per_tile(), length,
                                             output, product, product);
  }

 private:
  static FRACCONV_INLINE int64_t sample_index(const AxisPlan& y, const AxisPlan& x, int64_t i,
                                              int64_t j) {
    return x.winograd && !y.winograd ? j * y.count() + i : i * x.count() + j;
  }

  // Transforms a rows x columns grid along each Winograd axis, or copies it if there is none.
  template <typename Transform, typename In, typename Between, typename Out>
  FRACCONV_INLINE void along_both(int rows, int columns, int64_t length, In in, Between between,
                                  Out out, const Real* bias = nullptr) const {
    const bool both = y_.winograd && x_.winograd;
    for (int j = 0; y_.winograd && j < columns; ++j) {
      transform<Transform>(
          length, [&](int i) { return in(i, j); },
          [&](int i) { return both ? between(i, j) : out(i, j); }, both ? nullptr : bias);
    }
    for (int i = 0; x_.winograd && i < (both ? Transform::kOut : rows); ++i) {
      transform<Transform>(
          length, [&](int j) -> const Real* { return both ? between(i, j) : in(i, j); },
          [&](int j) { return out(i, j); }, bias);
    }
    if (y_.winograd || x_.winograd) return;
    transform<typename W::Identity>(
        length, [&](int) { return in(0, 0); }, [&](int) { return out(0, 0); }, bias);
  }

  // Calls `body(pixel, weight, its slope by the field's height, and by its width)`.
  template <typename Body>
  FRACCONV_INLINE void each_corner(Tile tile, int i, int j, bool with_slope, Body body) const {
    const Tap<double>&row = y_.samples[i], &column = x_.samples[j];
    for (int y_end = 0; y_end < 2 && row.uses(y_end, with_slope); ++y_end) {
      const int y = tile.y * y_.step + row.offset[y_end];
      if (y < 0 || y >= y_.side) continue;
      for (int x_end = 0; x_end < 2 && column.uses(x_end, with_slope); ++x_end) {
        const int x = tile.x * x_.step + column.offset[x_end];
        if (x < 0 || x >= x_.side) continue;
        body(int64_t{y} * x_.side + x, row.weight(y_end) * column.weight(x_end),
             row.slope(y_end) * column.weight(x_end), row.weight(y_end) * column.slope(x_end));
      }
    }
  }

  template <typename Element>
  FRACCONV_INLINE Element* output_at(Element* image, int64_t pitch, Tile tile, int i, int j,
                                     Element* outside) const {
    const int64_t y = tile.y * y_.outputs_per_tile() + i, x = tile.x * x_.outputs_per_tile() + j;
    return y < y_.outputs && x < x_.outputs ? image + (y * x_.outputs + x) * pitch : outside;
  }

  const AxisPlan &y_, &x_;
  Zeros<Real> zeros_;
  Scratch<Real> unused_;
};

}  // namespace fracconv::FRACCONV_ISA

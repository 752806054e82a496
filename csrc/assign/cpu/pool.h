// What both assignments form their pools from on the CPU: each image's boxes, and an index of the
// points that finds those in or near a box.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "assign/cpu/columns.h"
#include "assign/geometry.h"
#include "common/cpu/sharing.h"

namespace fracconv::FRACCONV_ISA {

// What a step costs in the simple operations of grain_for(), which decides whether threads repay
// their waking. They are counted from the code, not timed: only their order of magnitude matters.
constexpr int64_t kReadCost = 8;     // Reading one point, or one logit with its cost.
constexpr int64_t kBoxCost = 1000;   // Finding and ranking a box's own few dozen predictions.
constexpr int64_t kMatchCost = 100;  // Listing or writing a box's matches.

// The box around those of all lanes.
template <typename Real>
FRACCONV_INLINE Box<Real> around_all(const Box<Vec<Real>>& boxes) {
  return {.x1 = -(-boxes.x1).max(),
          .y1 = -(-boxes.y1).max(),
          .x2 = boxes.x2.max(),
          .y2 = boxes.y2.max()};
}

// The boxes of one image, without the padding rows.
template <template <typename> class Shape, typename Real>
struct Truth {
  std::vector<int> rows;  // Where each box stands in gt_boxes.
  Columns<Shape, Real> boxes;

  Truth(const Scene& scene, int64_t image) : rows(real_rows(scene, image)), boxes(rows.size()) {
    for (size_t g = 0; g < rows.size(); ++g) {
      boxes.set(g, Shape<Real>::read(scene.gt_boxes, image, rows[g]));
    }
  }

  // Outside the threads, where an exception keeps its type.
  static void check(const Scene& scene) {
    for (int64_t image = 0; image < scene.batch; ++image) {
      for (const int row : real_rows(scene, image)) {
        const auto refuse = [&](const std::string& problem) {
          throw std::invalid_argument(problem + " at [" + std::to_string(image) + ", " +
                                      std::to_string(row) + "]");
        };
        if (const int64_t label = scene.label(image, row); label >= scene.classes) {
          refuse("gt_labels must be below the number of classes, " + std::to_string(scene.classes) +
                 ", got " + std::to_string(label));
        }
        if (!Shape<Real>::read(scene.gt_boxes, image, row).finite()) {
          refuse("gt_boxes must be finite in rows that are not padding, got NaN or infinity");
        }
      }
    }
  }

 private:
  static std::vector<int> real_rows(const Scene& scene, int64_t image) {
    std::vector<int> rows;
    for (int row = 0; row < scene.boxes; ++row) {
      if (scene.label(image, row) >= 0) rows.push_back(row);
    }
    return rows;
  }
};

// The predictions' points, which the whole batch shares, in runs of consecutive ones. Heads list
// their points row by row, so a run lies close together, and a box skips most runs by their bounds.
template <typename Real>
struct Points {
  using V = Vec<Real>;
  // Timed on the scenes of benchmarks/assign.py with AVX-512: 16, 64 and 256 are within 10%, but
  // for 33,600 points, where 64 is best.
  static constexpr int kRun = 64;
  Columns<Point, Real> points;
  Columns<Box, Real> runs;  // The bounds of each, grown by `radius` strides.

  Points(const Scene& scene, Real radius)
      : points(scene.predictions), runs(ceil_div(scene.predictions, kRun)) {
    share_out(runs.size(), kRun, [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        const int first = int(run * kRun), last = std::min(first + kRun, scene.predictions);
        Box<V> around = Box<V>::nothing();
        for (int a = first; a < last; a += kLanes<Real>) {
          points.set_from(a, read(scene, a));
          around = around.joined(reach_of(points.from(a), V(radius)));
        }
        runs.set(run, around_all<Real>(around));
      }
    });
  }

  // Calls `body(index)`, in order, for each point that passes `test` in the runs that meet
  // `bounds`.
  template <typename Test, typename Body>
  FRACCONV_INLINE void find(const Box<V>& bounds, Test test, Body body) const {
    const auto meets = [&](const Box<V>& run) { return run.meets(bounds); };
    each_passing(runs, 0, runs.size(), meets, [&](int64_t run) {
      each_passing(points, run * kRun, std::min((run + 1) * kRun, points.size()), test, body);
    });
  }

 private:
  static FRACCONV_INLINE Point<V> read(const Scene& scene, int first) {
    constexpr DType kOwn = sizeof(Real) == 4 ? DType::float32 : DType::float64;
    const View &xy = scene.points, &strides = scene.strides;
    const int count = std::min(scene.predictions - first, kLanes<Real>);
    const bool packed = xy.dtype == kOwn && xy.strides[0] == 2 && xy.strides[1] == 1 &&
                        (!strides.data || (strides.dtype == kOwn && strides.strides[0] == 1));
    if (!packed || count < kLanes<Real>) {
      return in_lanes<Point, Real>(
          count, [&](int lane) { return Point<Real>::read(scene, first + lane); });
    }
    const Real* pairs = static_cast<const Real*>(xy.data) + 2 * int64_t{first};
    LaneIndices<Real> even;
    for (int lane = 0; lane < kLanes<Real>; ++lane) even[lane] = 2 * lane;
    return {
        .x = pick(pairs, even),
        .y = pick(pairs, even + 1),
        .stride = strides.data ? load(static_cast<const Real*>(strides.data) + first) : V(Real(0))};
  }
};

}  // namespace fracconv::FRACCONV_ISA

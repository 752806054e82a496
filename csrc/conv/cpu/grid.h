// Shares a loop of up to three dimensions among threads, in even parts.
#pragma once

#include <vector>

#include "conv/cpu/indices.h"

namespace fracconv::FRACCONV_ISA {

struct Dimension {
  int64_t total = 1;
  int64_t unit = 1;      // It is only cut at multiples of this.
  int64_t overhead = 0;  // The work that each further cut repeats, counted as `total` is.
  int64_t most_parts = INT64_MAX;
};

class Grid {
 public:
  struct Cell {
    std::array<int64_t, 3> place;
    std::array<IndexRange, 3> ranges;

    IndexRange operator[](int dimension) const { return ranges[dimension]; }
  };

  // Takes the cut whose largest cell is least work. Among equals, it cuts earlier dimensions.
  Grid(int64_t threads, Dimension a, Dimension b = {}, Dimension c = {}) : dimensions_{a, b, c} {
    const auto most = [](const Dimension& one, int64_t room) {
      return std::max<int64_t>(std::min({room, ceil_div(one.total, one.unit), one.most_parts}), 1);
    };
    const auto work = [](const Dimension& one, int64_t parts) {
      const int64_t longest = ceil_div(ceil_div(one.total, one.unit), parts) * one.unit;
      return double(std::min(longest, one.total) + one.overhead);
    };
    double least = INFINITY;
    for (int64_t k = 1; threads > 1 && k <= most(c, threads); ++k) {
      for (int64_t j = 1; j <= most(b, threads / k); ++j) {
        const int64_t i = most(a, threads / k / j);
        if (const double found = work(a, i) * work(b, j) * work(c, k); found < least)
          least = found, parts_[0] = i, parts_[1] = j, parts_[2] = k;
      }
    }
  }

  int64_t parts(int dimension) const { return parts_[dimension]; }
  int64_t size() const { return parts_[0] * parts_[1] * parts_[2]; }

  template <typename Body>
  void run(Body body) const {
    each_index([&](int64_t index) { body(cell(index)); });
  }

  // Adds up the cells' results in a fixed order, so that the bits repeat.
  template <typename Body>
  auto sum(Body body) const {
    using Result = decltype(body(cell(0)));
    Result first{};
    std::vector<Result> others(size() - 1);
    each_index([&](int64_t index) { (index ? others[index - 1] : first) = body(cell(index)); });
    for (const Result& other : others) first += other;
    return first;
  }

 private:
  template <typename Body>
  void each_index(Body body) const {
    parallel_for(size(), 1, [&](int64_t begin, int64_t end) __attribute__((noinline)) {
      for (int64_t index = begin; index < end; ++index) body(index);
    });
  }

  Cell cell(int64_t index) const {
    Cell found{};
    if (size() > 1) found.place = unravel(index, parts_);
    for (int i = 0; i < 3; ++i) {
      const Dimension& one = dimensions_[i];
      found.ranges[i] = parts_[i] == 1 ? IndexRange{0, one.total}
                                       : part_of(one.total, parts_[i], found.place[i], one.unit);
    }
    return found;
  }

  Dimension dimensions_[3];
  int64_t parts_[3] = {1, 1, 1};
};

}  // namespace fracconv::FRACCONV_ISA

// The samples' weights as the dense kernel multiplies them, and their gradient.
//
// Both go slice by slice. A slice is one panel of columns by as many rows as one product is deep,
// and holds a matrix for each sample: (sample along y, sample along x, row, column).
#pragma once

#include "conv/cpu/gemm.h"
#include "conv/cpu/grid.h"
#include "conv/cpu/weights.h"

namespace fracconv::FRACCONV_ISA {

// A group's columns are its output channels forward, and its input channels backward.
template <typename Real>
struct WeightLayout {
  const ConvParams& params;
  const Plans& plans;
  bool backward;
  int64_t rows, columns;
  int64_t most_rows;  // Of a slice.
  int64_t group_panels = ceil_div(columns, kPanel<Real>);
  int64_t padded_columns = round_up(columns, kLanes<Real>);
  // Panels are made as equal as they can be, since threads may get one each.
  int64_t panel_width = round_up(ceil_div(columns, group_panels), kLanes<Real>);

  struct Panel {
    int64_t group, first_column, width;  // The width is in whole vectors.
  };
  // Panels are numbered through all the groups.
  int64_t panels() const { return params.groups * group_panels; }
  Panel panel(int64_t index) const {
    const int64_t first = index % group_panels * panel_width;
    return {index / group_panels, first, std::min(panel_width, padded_columns - first)};
  }

  WeightSlice slice(Panel panel, IndexRange some_rows) const {
    const Map& weight = params.weight;
    const int64_t first_output = panel.group * (backward ? rows : columns);
    return {.first = backward ? weight.index(first_output + some_rows.first, panel.first_column, 0)
                              : weight.index(first_output + panel.first_column, some_rows.first, 0),
            .rows = some_rows.count,
            .row_stride = backward ? weight.image_size() : weight.channel_stride(),
            .columns = std::min(panel.width, columns - panel.first_column),
            .column_stride = backward ? weight.channel_stride() : weight.image_size(),
            .pitch = panel.width};
  }

  // Calls `body(whole slice's rows, those of them that are among `wanted`)`.
  template <typename Body>
  void each_slice(IndexRange wanted, Body body) const {
    for (int64_t first = wanted.first / most_rows * most_rows; first < wanted.end();
         first += most_rows) {
      const IndexRange whole{first, std::min(most_rows, rows - first)};
      body(whole, overlap(whole, wanted));
    }
  }

  // Of memory that holds every slice, with this many matrices in each.
  int64_t size(int64_t matrices) const { return params.groups * padded_columns * rows * matrices; }
  // In such memory, the place of the slice `whole`'s first matrix at `row`.
  int64_t index(Panel panel, IndexRange whole, int64_t row, int64_t matrices) const {
    const int64_t before = (panel.group * padded_columns + panel.first_column) * rows;
    return (before + whole.first * panel.width) * matrices + (row - whole.first) * panel.width;
  }
  auto sample_finder(Real* first, int64_t matrix_size) const {
    return [=, across = plans.x.samples()](int64_t i, int64_t j) {
      return first + (i * across + j) * matrix_size;
    };
  }
};

// Either packs all the weights at once, or each slice just before its use. That is repeated for
// every block, but never leaves the cache: Winograd's samples take up to seven times the taps'
// room.
template <typename Real>
class PackedWeights {
  using Layout = WeightLayout<Real>;

 public:
  PackedWeights(const Layout& layout, bool at_once, int64_t threads)
      : layout_(layout), all_(at_once ? layout.size(layout.plans.samples()) : 0) {
    if (!at_once) return;
    Grid(threads, {layout.panels()}, {.total = layout.rows, .overhead = 4}).run([&](auto cell) {
      for (int64_t index = cell[0].first; index < cell[0].end(); ++index) {
        const auto panel = layout.panel(index);
        layout.each_slice(cell[1], [&](IndexRange whole, IndexRange rows) {
          Real* first = &all_[layout.index(panel, whole, rows.first, layout.plans.samples())];
          pack_weights<Real>(layout.plans, layout.params.weight, layout.slice(panel, rows),
                             layout.sample_finder(first, whole.count * panel.width));
        });
      }
    });
  }

  bool are_all_packed() const { return all_.data(); }

  // For each of the panel's slices and each of these samples i along y, calls `body(rows, i,
  // matrices)`, where the matrices of the samples along x follow each other.
  template <typename Body>
  void each_row(typename Layout::Panel panel, IndexRange along_y, Body body) const {
    const Plans& plans = layout_.plans;
    const Map& weight = layout_.params.weight;
    const bool reads = !are_all_packed(), mixes = reads && !plans.keeps_taps();
    const int64_t most_size = layout_.most_rows * panel.width;
    const Scratch<Real> taps(reads ? weight.pixels() * most_size : 0);
    const Scratch<Real> mixed(mixes ? plans.x.samples() * most_size : 0);
    layout_.each_slice({0, layout_.rows}, [&](IndexRange rows, IndexRange) {
      const WeightSlice slice = layout_.slice(panel, rows);
      if (reads) slice.read(weight, taps.data());
      Real* first =
          reads ? taps.data() : &all_[layout_.index(panel, rows, rows.first, plans.samples())];
      for (int64_t i = along_y.first; i < along_y.end(); ++i) {
        if (mixes) {
          mix<Real>(plans.y.mixing, {i, 1}, plans.x.mixing, slice.matrix_size(),
                    tap_finder(weight, slice, taps.data()),
                    [&](int64_t, int64_t j) { return &mixed[j * slice.matrix_size()]; });
        }
        body(rows, i,
             mixes ? mixed.data() : layout_.sample_finder(first, slice.matrix_size())(i, 0));
      }
    });
  }

 private:
  const Layout& layout_;
  Scratch<Real> all_;
};

}  // namespace fracconv::FRACCONV_ISA

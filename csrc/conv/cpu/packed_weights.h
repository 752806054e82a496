// The samples' weights as the dense kernel multiplies them, and their gradient.
//
// Both go slice by slice. A slice is one panel of columns by as many rows as one product is deep,
// and holds a matrix for each sample: (sample along y, sample along x, row, column).
#pragma once

#include "conv/cpu/gemm.h"
#include "conv/cpu/grid.h"
#include "conv/cpu/pairs.h"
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
// room. In pairs, a word holds two rows.
template <typename Real>
class PackedWeights {
  using Layout = WeightLayout<Real>;

 public:
  PackedWeights(const Layout& layout, bool at_once, bool in_pairs, int64_t threads)
      : layout_(layout),
        per_word_(in_pairs ? 2 : 1),
        has_pairs_(in_pairs && !layout.backward && layout.plans.keeps_taps() &&
                   layout.params.weight.channels_last && layout.rows % 2 == 0),
        words_(in_words(layout)),
        all_(at_once ? words_.size(layout.plans.samples()) : 0) {
    if (!at_once) return;
    const Grid grid(threads, {layout.panels()},
                    {.total = layout.rows, .unit = per_word_, .overhead = 4});
    grid.run([&](const Grid::Cell& cell) {
      for (int64_t index = cell[0].first; index < cell[0].end(); ++index) {
        layout.each_slice(cell[1], [&](IndexRange whole, IndexRange rows) {
          pack(layout.panel(index), whole, rows);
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
      if (reads && has_pairs_) {
        read_pairs(slice, taps.data());
      } else if (reads) {
        slice.read(weight, taps.data());
      }
      for (int64_t i = along_y.first; i < along_y.end(); ++i) {
        if (!reads) {
          body(rows, i, packed(panel, rows, rows.first)(i, 0));
          continue;
        }
        const int64_t size = slice.matrix_size() / (has_pairs_ ? 2 : 1);
        Real* matrices = mixes ? mixed.data() : layout_.sample_finder(taps.data(), size)(i, 0);
        if (mixes) {
          mix<Real>(plans.y.mixing, {i, 1}, plans.x.mixing, size,
                    tap_finder(weight, slice, taps.data()),
                    [&](int64_t, int64_t j) { return matrices + j * size; });
        }
        for (int64_t j = 0; per_word_ == 2 && !has_pairs_ && j < plans.x.samples(); ++j)
          pair(slice, matrices + j * size, matrices + j * ceil_div(rows.count, 2) * panel.width);
        body(rows, i, matrices);
      }
    });
  }

 private:
  Layout in_words(Layout layout) const {
    layout.rows = ceil_div(layout.rows, per_word_), layout.most_rows /= per_word_;
    return layout;
  }

  // Gives the address of `row` in each sample's matrix of the slice `whole`.
  auto packed(typename Layout::Panel panel, IndexRange whole, int64_t row) const {
    const IndexRange words{whole.first / per_word_, ceil_div(whole.count, per_word_)};
    return words_.sample_finder(
        &all_[words_.index(panel, words, row / per_word_, layout_.plans.samples())],
        words.count * panel.width);
  }

  static void pair(const WeightSlice& slice, const Real* source, Real* target) {
    if constexpr (kCanPair<Real>) pair_rows(source, slice.rows, slice.pitch, target);
  }

  // As if each pair were a float32, which halves the transposing.
  void read_pairs(WeightSlice slice, Real* taps) const {
    Map words = layout_.params.weight;
    words.dtype = DType::float32, words.channels /= 2;
    slice.first /= 2, slice.rows /= 2, slice.column_stride /= 2;
    slice.read(words, taps);
  }

  void pack(typename Layout::Panel panel, IndexRange whole, IndexRange rows) const {
    const Plans& plans = layout_.plans;
    const Map& weight = layout_.params.weight;
    if (per_word_ == 1) {
      return pack_weights<Real>(plans, weight, layout_.slice(panel, rows),
                                packed(panel, whole, rows.first));
    }
    constexpr int64_t kRowsAtOnce = 16;  // They stay in cache until they are paired.
    const Scratch<Real> unpaired(plans.samples() * kRowsAtOnce * panel.width);
    each_piece(rows, kRowsAtOnce, [&](IndexRange some) {
      const WeightSlice slice = layout_.slice(panel, some);
      const auto source = sample_finder(plans, slice, unpaired.data());
      const auto target = packed(panel, whole, some.first);
      pack_weights<Real>(plans, weight, slice, source);
      for (int64_t j = 0; j < plans.samples(); ++j) pair(slice, source(0, j), target(0, j));
    });
  }

  const Layout& layout_;
  const int64_t per_word_;
  const bool has_pairs_;  // Whether the weight itself holds the words that are needed.
  const Layout words_;
  Scratch<Real> all_;
};

}  // namespace fracconv::FRACCONV_ISA

// The direct kernel, for depthwise convolution and for groups too narrow for a matrix product.
//
// With few channels to share an interpolated sample, it is cheapest to fold both axes: at most
// 5 x 5 slots for 3 x 3 taps, whatever the field. A vector holds adjacent channels of the target,
// even of different groups, and threads share out the target's rows.
//
// Forward, the source is the input and the target the output. Backward, the source is the output's
// gradient: convolved it gives the input's gradient, and correlated with the input, the weight's.
#pragma once

#include <optional>

#include "conv/cpu/costs.h"
#include "conv/cpu/rows.h"
#include "conv/cpu/weights.h"
#include "conv/cpu/window.h"

namespace fracconv::FRACCONV_ISA {

template <typename Real>
class Direct {
  static constexpr int lanes = kLanes<Real>;

 public:
  Direct(const ConvParams& params, bool backward)
      : params_(params),
        backward_(backward),
        source_(backward ? params.output : params.input),
        target_(backward ? params.input : params.output),
        plans_{.y = folded_plan(params.geometry, 0, params.grad_field),
               .x = folded_plan(params.geometry, 1, params.grad_field)},
        grouping_{.sources = source_.channels / params.groups,
                  .targets = target_.channels / params.groups},
        slice_(whole_weight<Real>(params.weight)),
        weight_pitch_(odd_pitch<Real>(target_.channels)),
        weights_size_(plans_.slots() * grouping_.sources * weight_pitch_),
        cost_(direct_cost<Real>(params, plans_, source_, target_, weights_size_, backward,
                                works_in_place())) {}

  double cost() const {
    return grouping_.fits(lanes, params_.groups) ? cost_.rows + cost_.weights : INFINITY;
  }

  void forward() {
    const Scratch<Real> weights(weights_size_);
    pack_weights<Real>(plans_, params_.weight, slice_,
                       sample_finder(plans_, slice_, weights.data()));
    const Zeros<Real> bias(weight_pitch_);
    read_bias(params_, {0, target_.channels}, bias.data());
    run({target_, weights.data(), bias.data(), nullptr});
  }

  void backward() {
    const bool correlates = params_.grad_weight.data || params_.grad_field;
    const Scratch<Real> packed(plans_.slots() * slice_.matrix_size());
    const Zeros<Real> weights(weights_size_), no_bias(weight_pitch_);
    const Zeros<double> totals(correlates ? weights_size_ : 0);
    pack_weights<Real>(plans_, params_.weight, slice_,
                       sample_finder(plans_, slice_, packed.data()));
    each_weight([&](int64_t forward, int64_t backward) { weights[backward] = packed[forward]; });
    run({params_.grad_input, weights.data(), no_bias.data(), correlates ? totals.data() : nullptr});
    if (!correlates) return;

    each_weight([&](int64_t forward, int64_t backward) { packed[forward] = totals[backward]; });
    write_field_gradient(params_, write_unpacked_gradient(plans_, params_, slice_, packed.data()));
  }

 private:
  // Where a window lies in any row, and which slots it reads.
  struct WindowPlan {
    int64_t source, target;  // Its first pixel in each.
    int count;
    IndexRange slots;  // In along_x_.
  };

  // The weights that a window reads are (slot, source within the group, target's channel).
  int64_t weight_index(int64_t slot, int64_t source, int64_t target) const {
    return (slot * grouping_.sources + source) * weight_pitch_ + target;
  }

  // Sources and targets change places in the backward pass. There, this calls `body` with each
  // weight's index as it is packed for the forward pass, and with its weight_index.
  template <typename Body>
  void each_weight(Body body) const {
    if (grouping_.is_depthwise()) {
      for (int64_t index = 0; index < weights_size_; ++index) body(index, index);
      return;
    }
    const int64_t inputs = grouping_.targets, outputs = grouping_.sources;
    for (int64_t slot = 0; slot < plans_.slots(); ++slot) {
      for (int64_t i = 0; i < inputs; ++i) {
        for (int64_t o = 0; o < outputs; ++o) {
          const int64_t forward = slot * slice_.matrix_size() + i * slice_.pitch + o;
          const int64_t backward = weight_index(slot, o, i);
          for (int64_t group = 0; group < params_.groups; ++group)
            body(forward + group * outputs, backward + group * inputs);
        }
      }
    }
  }

  // Along one axis, the source's pixel that a target's pixel reads through a slot. Backward there
  // is none if the stride skipped that output.
  std::optional<int64_t> source_of(const AxisPlan& plan, int slot, int64_t target) const {
    const int offset = plan.reads[slot].offset[0];
    if (!backward_) return target * plan.stride + offset;
    if ((target - offset) % plan.stride) return std::nullopt;
    return (target - offset) / plan.stride;
  }
  // In pixels, from one of a window's pixels to the next.
  int64_t source_step() const { return backward_ ? 1 : plans_.x.stride; }
  int64_t target_step() const { return backward_ ? plans_.x.stride : 1; }

  // Backward at stride 2, the even and the odd pixels of a row are reached by different slots, so
  // they get windows of their own. This plans those for the pixels that are like `first`.
  void plan_windows(int64_t first) {
    std::vector<AdjacentSlots> found;
    for (int index = 0, slots = plans_.x.slots(); index < slots; ++index) {
      const int slot = backward_ ? slots - 1 - index : index;  // From left to right in the source.
      const auto offset = source_of(plans_.x, slot, first);
      if (!offset) continue;
      auto joined = std::find_if(found.begin(), found.end(), [&](const AdjacentSlots& some) {
        return some.count < AdjacentSlots::kMost &&
               some.offset + some.count * source_step() == *offset;
      });
      if (joined == found.end())
        joined = found.insert(joined, {.offset = *offset, .count = 0, .weights = {}});
      joined->weights[joined->count++] = weight_index(plans_.slot_at(0, slot), 0, 0);
    }
    const int64_t all = ceil_div(target_.width - first, target_step()), step = source_step();
    for (int64_t start = 0, count; start < all; start += count) {
      count = window_size(all - start);
      const int64_t before = along_x_.size();
      for (AdjacentSlots slots : found) {
        for (int k = 0; k < count + slots.count - 1; ++k)
          slots.on_map |= IndexRange{0, source_.width}.holds((start + k) * step + slots.offset)
                          << k;
        if (slots.on_map) along_x_.push_back(slots);
      }
      windows_.push_back({.source = start * step,
                          .target = first + start * target_step(),
                          .count = int(count),
                          .slots = {before, int64_t(along_x_.size()) - before}});
    }
  }

  // Whether the windows can work on the maps themselves. If not, rows pass through copies.
  bool works_in_place() const {
    return grouping_.is_depthwise() && source_.channels_last && target_.channels_last &&
           target_.channels >= lanes && source_.dtype != DType::float16;
  }

  typename RowRing<Real>::Extent ring_extent(int64_t threads) const {
    constexpr int64_t kRingBytes = 640 << 10;  // Within a core's L2 cache.
    constexpr int64_t kLeastStream = 64;       // Pixels of a plane.
    constexpr int64_t kRowsForAThread = 4;     // So that their shares come out near even.
    const int64_t rows = std::min<int64_t>(
        2 * plans_.y.reach() + 1 + (at_once() - 1) * plans_.y.stride, source_.height);
    // Every plane is a stream through memory, and the processor can only fetch ahead in a few, so
    // they are taken one vector at a time. Otherwise it takes as many channels as fit the cache.
    if (!source_.channels_last && !target_.channels_last && source_.pixels() >= kLeastStream)
      return {.rows = rows, .targets = lanes};
    constexpr int64_t kTargetRows = 2;  // One that is written, and one that is read.
    const int64_t bytes_each =
        (rows * grouping_.sources + kTargetRows) * sizeof(Real) * source_.width;
    const int64_t fitting =
        std::max<int64_t>({kRingBytes / bytes_each, 4 * lanes / grouping_.sources, lanes});
    const int64_t pieces =
        std::max(works_in_place() ? 1 : ceil_div(target_.channels, fitting),
                 kRowsForAThread * (threads - 1) / (target_.batch * target_.height) + 1);
    return {.rows = rows, .targets = round_up(ceil_div(target_.channels, pieces), lanes)};
  }
  // Of the target's rows.
  int64_t at_once() const {
    constexpr int64_t kRowsInPlace = 4;
    return works_in_place() ? kRowsInPlace : rows_at_once(target_);
  }
  // The target's channels are taken in this many pieces. In place, each has at least a vector.
  int64_t pieces() const {
    return ceil_div(target_.channels - (works_in_place() ? target_.channels % lanes : 0),
                    extent_.targets);
  }

  struct Job {
    const Map& result;  // Convolves into this, if it is present,
    const Real *weights, *bias;
    double* totals;  // and correlates into these, if they are.
  };

  void run(const Job& job) {
    for (int64_t first = 0; first < target_step(); ++first) plan_windows(first);
    const int64_t threads = threads_for(cost_.rows);
    extent_ = ring_extent(threads);
    const Grid grid(threads, {target_.batch * pieces() * target_.height});
    // The first thread adds to `totals` itself, and each other one to a copy.
    const int64_t others = job.totals ? grid.size() - 1 : 0;
    const Scratch<double> copies(others * weights_size_);
    grid.run([&](const Grid::Cell& cell) {
      Job own = job;
      if (job.totals && cell.place[0] > 0) {
        own.totals = &copies[(cell.place[0] - 1) * weights_size_];
        std::fill_n(own.totals, weights_size_, 0.0);
      }
      if constexpr (std::is_same_v<Real, float>) {
        if (works_in_place() && source_.dtype == DType::bfloat16)
          return run_rows<BFloat16>(cell[0], own);
      }
      run_rows<Real>(cell[0], own);
    });
    if (others == 0) return;
    Grid(others > 1 ? threads : 1, {weights_size_, lanes}).run([&](const Grid::Cell& cell) {
      for (int64_t copy = 0, first = cell[0].first; copy < others; ++copy)
        add_to(job.totals + first, &copies[copy * weights_size_ + first], cell[0].count);
    });
  }

  // One row of the target, for some of its channels.
  template <typename T>
  struct Row {
    std::span<const SourceRow<T>> sources;
    T *result, *input;  // Either may be null.
  };
  // Rows that each window goes down together, since they read much the same pixels.
  template <typename T>
  struct Band {
    std::span<const Row<T>> rows;
    int64_t source_pitch, target_pitch;
    IndexRange channels;
    std::array<std::span<const std::byte>, 3> next;
  };

  template <typename T>
  __attribute__((noinline)) void run_band(const Band<T> band, const Job job, Real* sums) const {
    // In place there is no padding, so the last vector moves back over some channels that are done.
    const int64_t last_vector =
        works_in_place() ? band.channels.count - lanes : band.channels.count;
    // Each window fetches a share of the rows that come next, in the order of memory. The
    // processor cannot foresee that from the windows' own scattered reads.
    const int64_t calls = windows_.size() * ceil_div(band.channels.count, lanes) * band.rows.size();
    Fetcher fetchers[] = {{band.next[0], calls}, {band.next[1], calls}, {band.next[2], calls}};
    for (const WindowPlan& plan : windows_) {
      Window<T> window{.along_x = {along_x_.data() + plan.slots.first, size_t(plan.slots.count)},
                       .rows = {},
                       .source_start = 0,
                       .source_pitch = band.source_pitch,
                       .source_step = source_step() * band.source_pitch,
                       .target = nullptr,
                       .target_step = target_step() * band.target_pitch,
                       .count = plan.count};
      const int64_t place = plan.target * band.target_pitch;
      with_window_width(plan.count, [&](auto pixels) FRACCONV_LAMBDA {
        for (int64_t next = 0; next < band.channels.count; next += lanes) {
          const int64_t c = std::min(next, last_vector);
          window.source_start = plan.source * band.source_pitch + c * grouping_.sources;
          for (const Row<T>& row : band.rows) {
            window.rows = row.sources;
            fetchers[0].fetch_some();
            if (row.result) {
              fetchers[1].fetch_some();
              window.target = row.result + place + c;
              window.template convolve<pixels.value>(job.weights + c,
                                                     load(job.bias + band.channels.first + c));
            }
            if (row.input) {
              fetchers[2].fetch_some();
              window.target = row.input + place + c;
              window.template correlate<pixels.value>(sums + c, next - c);
            }
          }
        }
      });
    }
  }

  // The memory that these rows of the target are the first to need: of the source, the result and
  // the input. Nothing, if the maps are in cache already or pass through copies.
  template <typename T>
  std::array<std::span<const std::byte>, 3> first_needed_by(int64_t image, IndexRange band,
                                                            const Job& job) const {
    constexpr int64_t kCachedBytes = 4 << 20;
    const int64_t bytes = (source_.size() + (1 + backward_) * target_.size()) * sizeof(T);
    if (!works_in_place() || pieces() > 1 || bytes < kCachedBytes * (backward_ ? 1 : 2)) return {};
    const auto rows_of = [&](const Map& map, int64_t top, int64_t end) {
      const IndexRange rows = overlap({0, map.data ? map.height : 0}, {top, end - top});
      return std::as_bytes(
          std::span(map.as<T>() + (rows.count ? map.index(image, 0, rows.first * map.width) : 0),
                    rows.count * map.width * map.channels));
    };
    const auto source_end = [&, stride = plans_.y.stride, reach = plans_.y.reach()](int64_t row) {
      return (backward_ ? (row + reach) / stride : row * stride + reach) + 1;
    };
    return {rows_of(source_, source_end(band.first - 1), source_end(band.end() - 1)),
            rows_of(job.result, band.first, band.end()), rows_of(target_, band.first, band.end())};
  }

  // Rows are numbered down an image, then over the pieces of its channels, then over the images.
  // Unless it works in place, T is Real.
  template <typename T>
  void run_rows(IndexRange rows, const Job& job) const {
    // The weight's gradient is summed in Real for about this many windows, and then added to the
    // totals in double. One running sum would lose precision.
    constexpr int kWindowsPerSum = 256;

    const bool copies = !works_in_place();
    const Map& result = job.result;
    const int64_t pieces = this->pieces();
    const int64_t pitch = copies ? odd_pitch<Real>(extent_.targets) : target_.channels;
    const int64_t row_size = target_.width * pitch, at_once = this->at_once();
    std::optional<RowRing<Real>> ring;
    if (copies) ring.emplace(source_, grouping_, extent_);
    const Scratch<Real> result_rows(copies && result.data ? at_once * row_size : 0);
    const Scratch<Real> input_rows(copies && job.totals ? at_once * row_size : 0);
    const Zeros<Real> sums(job.totals ? weights_size_ : 0);
    const Scratch<SourceRow<T>> sources(at_once * plans_.y.slots() * grouping_.sources);
    const Scratch<Row<T>> band(at_once);
    std::vector<int64_t> windows_summed(pieces);
    const auto move_sums = [&](IndexRange channels) {
      for (int64_t start = channels.first; start < weights_size_; start += weight_pitch_) {
        for (int64_t i = start; i < start + channels.count; ++i)
          job.totals[i] += sums[i], sums[i] = 0;
      }
    };

    for (int64_t next = rows.first, count; next < rows.end(); next += count) {
      const auto [image, piece, top] = unravel(next, {target_.batch, pieces, target_.height});
      count = std::min({at_once, target_.height - top, rows.end() - next});
      const int64_t first = piece * extent_.targets;
      const Region region{
          .image = image,
          .rows = {top, count},
          .channels = {first, piece + 1 < pieces ? extent_.targets : target_.channels - first}};
      if (copies && (next == rows.first || top == 0)) ring->select(image, region.channels);
      if (input_rows.data()) copy_region<true>(target_, region, input_rows.data(), pitch);
      const auto row_of = [&](const Map& map, int64_t y) {
        return map.as<T>() + map.index(region.image, first, y * map.width);
      };
      SourceRow<T>* end = sources.data();
      for (int64_t y = top; y < top + count; ++y) {
        const auto target_in = [&](const Map& map, const Scratch<Real>& copy) {
          return copies ? reinterpret_cast<T*>(&copy[(y - region.rows.first) * row_size])
                        : row_of(map, y);
        };
        const SourceRow<T>* const begin = end;
        for (int slot = 0; slot < plans_.y.slots(); ++slot) {
          const int64_t source_y = source_of(plans_.y, slot, y).value_or(-1);
          if (source_y < 0 || source_y >= source_.height) continue;
          const T* pixels =
              copies ? reinterpret_cast<const T*>(ring->row(source_y)) : row_of(source_, source_y);
          for (int64_t i = 0; i < grouping_.sources; ++i) {
            *end++ = {.pixels = pixels + i * lanes,
                      .weights = weight_index(plans_.slot_at(slot, 0), i, first)};
          }
        }
        band[y - top] = {.sources = {begin, end},
                         .result = result.data ? target_in(result, result_rows) : nullptr,
                         .input = job.totals ? target_in(target_, input_rows) : nullptr};
      }
      run_band<T>({.rows = {band.data(), size_t(count)},
                   .source_pitch = copies ? ring->pitch() : source_.channels,
                   .target_pitch = pitch,
                   .channels = region.channels,
                   .next = first_needed_by<T>(image, {top + count, count}, job)},
                  job, sums.data());
      int64_t& summed = windows_summed[piece];
      if (job.totals && (summed += count * windows_.size()) >= kWindowsPerSum)
        move_sums(region.channels), summed = 0;
      if (result_rows.data()) copy_region<false>(result, region, result_rows.data(), pitch);
    }
    if (job.totals) move_sums({0, target_.channels});
  }

  const ConvParams& params_;
  bool backward_;
  const Map &source_, &target_;
  Plans plans_;
  Grouping grouping_;
  WeightSlice slice_;  // The whole weight.
  int64_t weight_pitch_, weights_size_;
  DirectCost cost_;
  std::vector<WindowPlan> windows_;
  std::vector<AdjacentSlots> along_x_;
  typename RowRing<Real>::Extent extent_;
};

}  // namespace fracconv::FRACCONV_ISA

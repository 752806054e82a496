// Records of numbers, such as boxes and points, as SIMD vectors: a record to each lane.
#pragma once

#include <algorithm>

#include "common/cpu/vector.h"

namespace fracconv::FRACCONV_ISA {

template <template <typename> class Record, typename Real>
constexpr int kFields = sizeof(Record<Real>) / sizeof(Real);

// The record whose i-th field is `field(i)`.
template <template <typename> class Record, typename Real, typename V, typename Field>
FRACCONV_INLINE Record<V> record_of(Field field) {
  return [&]<int... kField>(std::integer_sequence<int, kField...>) FRACCONV_LAMBDA {
    return Record<V>{V(field(kField))...};
  }(std::make_integer_sequence<int, kFields<Record, Real>>{});
}

// Writes the fields of `record`, `pitch` numbers apart.
template <template <typename> class Record, typename Real>
FRACCONV_INLINE void spread(const Record<Real>& record, Real* target, int64_t pitch) {
  const auto fields = bit_cast<std::array<Real, kFields<Record, Real>>>(record);
  for (size_t field = 0; field < fields.size(); ++field) target[field * pitch] = fields[field];
}

// The records `record(0)` to `record(count - 1)` in the first lanes, and zeros in the others.
template <template <typename> class Record, typename Real, typename RecordOf>
FRACCONV_INLINE Record<Vec<Real>> in_lanes(int count, RecordOf record) {
  Real fields[kFields<Record, Real> * kLanes<Real>] = {};
  for (int lane = 0; lane < count; ++lane) spread(record(lane), fields + lane, kLanes<Real>);
  return record_of<Record, Real, Vec<Real>>(
      [&](int field) { return load(fields + field * kLanes<Real>); });
}

// The numbers at `address(0)`, `address(1)` and so on, converted.
template <typename Real, typename Address>
FRACCONV_INLINE Vec<Real> gather(Address address) {
  using T = std::remove_cvref_t<decltype(*address(0))>;
  if constexpr (sizeof(T) == 2 && sizeof(Real) == 4) {
    const auto halves = [&]<int... kLane>(std::integer_sequence<int, kLane...>) FRACCONV_LAMBDA {
      return Raw<uint16_t, kLanes<Real>>{load_bytes<uint16_t>(address(kLane))...};
    }(std::make_integer_sequence<int, kLanes<Real>>{});
    return load(bit_cast<std::array<T, kLanes<Real>>>(halves).data());
  } else {
    return vector_of<Real>([&](int lane) FRACCONV_LAMBDA { return Real(widen(*address(lane))); });
  }
}

// A table of records, stored field by field so that one load reads a field of several rows.
// Rows past the end are NaN, which no geometric test accepts.
template <template <typename> class Record, typename Real>
class Columns {
  using V = Vec<Real>;

 public:
  explicit Columns(int64_t count)
      : count_(count),
        pitch_(round_up(count, kLanes<Real>)),
        data_(kFields<Record, Real> * pitch_) {
    for (int field = 0; field < kFields<Record, Real>; ++field) {
      std::fill_n(column(field) + count, pitch_ - count, Real(NAN));
    }
  }
  int64_t size() const { return count_; }

  FRACCONV_INLINE void set(int64_t row, const Record<Real>& record) {
    spread(record, data_.data() + row, pitch_);
  }
  // A vector's worth of rows. The table's end may cut it short.
  FRACCONV_INLINE void set_from(int64_t first_row, const Record<V>& records) {
    const auto fields = bit_cast<std::array<V, kFields<Record, Real>>>(records);
    const auto inside = first_lanes<Real>(count_ - first_row);
    for (int field = 0; field < kFields<Record, Real>; ++field)
      store(column(field) + first_row, choose(inside, fields[field], V(Real(NAN))));
  }
  FRACCONV_INLINE Record<Real> get(int64_t row) const {
    return record_of<Record, Real, Real>([&](int field) { return column(field)[row]; });
  }
  FRACCONV_INLINE Record<V> from(int64_t first_row) const {
    return record_of<Record, Real, V>([&](int field) { return load(column(field) + first_row); });
  }
  FRACCONV_INLINE Record<V> repeated(int64_t row) const {
    return record_of<Record, Real, V>([&](int field) { return column(field)[row]; });
  }
  FRACCONV_INLINE Record<V> gathered(const int* rows) const {
    return record_of<Record, Real, V>([&](int field) FRACCONV_LAMBDA {
      return vector_of<Real>([&](int lane) FRACCONV_LAMBDA { return column(field)[rows[lane]]; });
    });
  }

 private:
  FRACCONV_INLINE Real* column(int field) const { return data_.data() + field * pitch_; }

  int64_t count_, pitch_;
  Scratch<Real> data_;
};

// Collects scattered indices into full vectors, for maths that is too dear to run on idle lanes.
// `produce(add)` calls `add(index)`. `consume(indices, count)` gets a vector's worth at a time, in
// which the entries from `count` on repeat the last one.
template <typename Real, typename Produce, typename Consume>
FRACCONV_INLINE void in_full_vectors(Produce produce, Consume consume) {
  int waiting[kLanes<Real>], count = 0;
  produce([&](int index) {
    waiting[count++] = index;
    if (count == kLanes<Real>) consume(waiting, std::exchange(count, 0));
  });
  if (count == 0) return;
  std::fill(waiting + count, waiting + kLanes<Real>, waiting[count - 1]);
  consume(waiting, count);
}

// Calls `body(row)` for each row of `table` whose record passes `test`.
template <template <typename> class Record, typename Real, typename Test, typename Body>
FRACCONV_INLINE void each_passing(const Columns<Record, Real>& table, int64_t begin, int64_t end,
                                  Test test, Body body) {
  for (int64_t first = begin; first < end; first += kLanes<Real>) {
    each_lane(test(table.from(first)), [&](int lane) {
      if (first + lane < end) body(int(first) + lane);
    });
  }
}

}  // namespace fracconv::FRACCONV_ISA

// The steps that fracconv/ops/cuda_conv puts around cuDNN's convolution.
#include "conv/cuda/binding.h"

namespace fracconv {
namespace {

ColumnParams column_params(const Map& input, const Field& field, Pair taps, Pair stride,
                           int64_t groups, int64_t first_row, int64_t rows) {
  require_groups(groups, input.channels, "input");
  ColumnParams params{.geometry = geometry_of({input.height, input.width}, taps, stride, field),
                      .groups = groups};
  const int64_t last = 2 * kMaxSide / params.geometry.stride[0];
  require(first_row >= -last && first_row <= last && rows >= 0 && rows <= last - first_row,
          "first_row and rows must stay near the map, got ", first_row, " and ", rows);
  params.first_row = int(first_row), params.input = input;
  return params;
}

Shape column_shape(const ColumnParams& params, int64_t rows) {
  const Geometry& geometry = params.geometry;
  return {params.input.batch, params.input.channels * geometry.taps[0] * geometry.taps[1], rows,
          ceil_div(params.input.width, geometry.stride[1])};
}

Tensor sample(Tensor input, OptionalTensor field, double field_h, double field_w, int64_t taps_h,
              int64_t taps_w, int64_t stride_h, int64_t stride_w, int64_t groups, int64_t first_row,
              int64_t rows) {
  const Dense x = dense(input, "input", true);
  ColumnParams params =
      column_params(x.map, field_of(field, field_h, field_w, input), {taps_h, taps_w},
                    {stride_h, stride_w}, groups, first_row, rows);
  const Dense columns = dense_empty(input, column_shape(params, rows), true);
  params.columns = columns.map;
  run_step(input, sample_taps, params);
  return columns.tensor;
}

// Returns the field's gradient.
Tensor spread(Tensor grad_input, Tensor grad_columns, Tensor input, OptionalTensor field,
              double field_h, double field_w, int64_t taps_h, int64_t taps_w, int64_t stride_h,
              int64_t stride_w, int64_t groups, int64_t first_row, bool accumulate,
              bool needs_field) {
  const Dense x = dense(input, "input", true), columns = dense(grad_columns, "grad_columns", true);
  ColumnParams params =
      column_params(x.map, field_of(field, field_h, field_w, input), {taps_h, taps_w},
                    {stride_h, stride_w}, groups, first_row, columns.map.height);
  require_like(grad_columns, "grad_columns", input, column_shape(params, columns.map.height));
  require_like(grad_input, "grad_input", input, shape_of(input));
  const Tensor grad_field = empty_field_gradient(input, needs_field);
  params.columns = columns.map;
  params.grad_input = writable_map(grad_input, "grad_input", true);
  // Whole images of an aligned tensor are aligned whenever the kernel uses packs.
  require(uintptr_t(params.grad_input.data) % 16 == 0 || x.map.channels * input.element_size() % 16,
          "grad_input must be aligned to 16 bytes");
  params.accumulate = accumulate;
  params.grad_field = needs_field ? static_cast<double*>(grad_field.data_ptr()) : nullptr;
  run_step(input, spread_taps, params);
  return grad_field;
}

// An axis with a radius is folded. One without is sampled, or else kept as it is.
FoldedAxis folded_axis(std::optional<int64_t> radius, bool sampled) {
  if (!radius) return {.kind = sampled ? FoldedAxis::kSampled : FoldedAxis::kKept};
  require(*radius >= 0 && *radius < 1 << 14 && !sampled,
          "radius must be 0 to 16383, on an axis that is not sampled, got ", *radius);
  return {.kind = FoldedAxis::kFolded, .radius = int(*radius)};
}

FoldParams fold_params(const Dense& weight, double field_h, double field_w, FoldedAxis y,
                       FoldedAxis x) {
  const Pair taps{weight.map.height, weight.map.width};
  const Field field = field_of({}, field_h, field_w, weight.tensor);
  return {.geometry = geometry_of({kMaxSide, kMaxSide}, taps, {1, 1}, field),
          .axes = {y, x},
          .weight = weight.map};
}

Shape folded_shape(const FoldParams& params) {
  return {params.weight.batch,
          params.weight.channels * params.sampled_taps(0) * params.sampled_taps(1),
          params.folded_side(0), params.folded_side(1)};
}

Tensor fold(Tensor weight, double field_h, double field_w, std::optional<int64_t> radius_h,
            std::optional<int64_t> radius_w, bool sampled_h, bool sampled_w, bool channels_last) {
  const Dense taps = dense(weight, "weight");
  FoldParams params = fold_params(taps, field_h, field_w, folded_axis(radius_h, sampled_h),
                                  folded_axis(radius_w, sampled_w));
  const Dense folded = dense_empty(weight, folded_shape(params), channels_last);
  params.folded = folded.map;
  run_step(weight, fold_weight, params);
  return folded.tensor;
}

Tensor unfold(Tensor grad_folded, Tensor weight, double field_h, double field_w,
              std::optional<int64_t> radius_h, std::optional<int64_t> radius_w, bool sampled_h,
              bool sampled_w) {
  const Dense grad = dense(grad_folded, "grad_folded");
  require(weight.dim() == 4, "weight must have 4 dimensions, got shape ", ShapeOf{weight});
  require_device(weight, "weight", grad_folded);
  const Dense grad_weight = dense_empty(grad_folded, shape_of(weight), is_channels_last(weight));
  FoldParams params = fold_params(grad_weight, field_h, field_w, folded_axis(radius_h, sampled_h),
                                  folded_axis(radius_w, sampled_w));
  require_shape(grad_folded, "grad_folded", folded_shape(params));
  params.folded = grad.map;
  run_step(grad_folded, unfold_weight, params);
  return grad_weight.tensor;
}

void copy_layout(Tensor target, Tensor source, bool to_channels_last) {
  const Dense from = dense(source, "source", !to_channels_last);
  require_like(target, "target", source, shape_of(source));
  run_step(source, change_layout, from.map, writable_map(target, "target", to_channels_last));
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl("_sample_taps", TORCH_BOX(&sample));
  library.impl("_spread_taps", TORCH_BOX(&spread));
  library.impl("_fold_weight", TORCH_BOX(&fold));
  library.impl("_unfold_weight", TORCH_BOX(&unfold));
  library.impl("_copy_layout", TORCH_BOX(&copy_layout));
}

}  // namespace fracconv

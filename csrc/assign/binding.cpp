#include "common/binding.h"

#include "assign/assign.h"

namespace fracconv {
namespace {

// Rows are counted in 32 bits, with room for a loop to step past the end.
constexpr int64_t kMaxCount = 1 << 30;

View view_of(const Tensor& tensor, const char* name, const Tensor& like, const Shape& shape) {
  require_device(tensor, name, like);
  require_shape(tensor, name, shape);
  View view{tensor.data_ptr(), dtype_of(tensor, name)};
  std::copy_n(tensor.strides().begin(), shape.size(), view.strides);
  return view;
}

std::tuple<Tensor, Tensor> assign(Tensor pred_boxes, Tensor cls_logits, OptionalTensor obj_logits,
                                  Tensor points, Tensor strides, Tensor gt_boxes, Tensor gt_labels,
                                  int64_t rule, int64_t top_m, double keep_fraction) {
  require(cls_logits.dim() == 3 && cls_logits.size(2) > 0,
          "cls_logits must be (B, A, C) with C at least 1, got ", ShapeOf{cls_logits});
  const int64_t batch = cls_logits.size(0), count = cls_logits.size(1),
                classes = cls_logits.size(2);
  require(gt_labels.dim() == 2 && gt_labels.size(0) == batch, "gt_labels must be (", batch,
          ", G), got ", ShapeOf{gt_labels});
  const int64_t boxes = gt_labels.size(1);
  require(gt_labels.scalar_type() == ScalarType::Long, "gt_labels must be int64, got ",
          gt_labels.scalar_type());
  require_device(gt_labels, "gt_labels", pred_boxes);
  require(count <= kMaxCount && classes <= kMaxCount && boxes <= kMaxCount,
          "cls_logits and gt_labels must have at most 2^30 entries along an axis");
  require(rule >= 0 && rule <= int(Rule::rtmdet), "rule must be 0, 1 or 2, got ", rule);
  require(top_m >= 1 && top_m <= kMaxTopM, "top_m must be 1 to ", kMaxTopM, ", got ", top_m);
  require(keep_fraction > 0 && keep_fraction <= 1,
          "keep_fraction must be above 0 and at most 1, got ", keep_fraction);

  AssignParams params{};
  params.pred_boxes = view_of(pred_boxes, "pred_boxes", pred_boxes, {batch, count, 4});
  params.cls_logits = view_of(cls_logits, "cls_logits", pred_boxes, {batch, count, classes});
  if (obj_logits)
    params.obj_logits = view_of(*obj_logits, "obj_logits", pred_boxes, {batch, count});
  if (Rule(rule) == Rule::rtmdet) params.obj_logits = {};
  params.points = view_of(points, "points", pred_boxes, {count, 2});
  params.strides = view_of(strides, "strides", pred_boxes, {count});
  params.gt_boxes = view_of(gt_boxes, "gt_boxes", pred_boxes, {batch, boxes, 4});
  params.gt_labels = static_cast<const int64_t*>(gt_labels.data_ptr());
  std::copy_n(gt_labels.strides().begin(), 2, params.label_strides);
  params.batch = batch;
  params.predictions = int(count), params.classes = int(classes), params.boxes = int(boxes);
  params.rule = Rule(rule);
  params.top_m = int(top_m);
  params.keep = keep_fraction < 1 ? int(std::ceil(keep_fraction * double(count))) : -1;
  params.in_double =
      params.pred_boxes.dtype == DType::float64 || params.gt_boxes.dtype == DType::float64;

  const Tensor gt_index = empty(pred_boxes, {batch, count}, ScalarType::Long);
  const Tensor iou =
      empty(pred_boxes, {batch, count}, params.in_double ? ScalarType::Double : ScalarType::Float);
  params.gt_index = static_cast<int64_t*>(gt_index.data_ptr());
  params.iou = iou.data_ptr();
  if (batch * count > 0) {
    run_on(pred_boxes,
           [&](auto target, Context& context) { dynamic_k_assign<target.value>(params, context); });
  }
  return {gt_index, iou};
}

}  // namespace

FRACCONV_REGISTER(library) { library.impl("dynamic_k_assign", TORCH_BOX(&assign)); }

}  // namespace fracconv

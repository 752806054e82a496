#include "common/binding.h"

#include <cfloat>

#include "assign/assign.h"

namespace fracconv {
namespace {

// Rows are counted in 32 bits, with room for a loop to step past the end.
constexpr int64_t kMaxCount = 1 << 30;

using Outputs = std::tuple<Tensor, Tensor>;

View view_of(const Tensor& tensor, const char* name, const Tensor& like, const Shape& shape) {
  require_device(tensor, name, like);
  require_shape(tensor, name, shape);
  View view{.data = tensor.data_ptr(), .dtype = dtype_of(tensor, name)};
  std::copy_n(tensor.strides().begin(), shape.size(), view.strides);
  return view;
}

// The inputs that both assignments have. A box is `box_size` numbers.
Scene scene_of(const Tensor& pred_boxes, const Tensor& pred_classes, const char* classes_name,
               const Tensor& points, const Tensor& gt_boxes, const Tensor& gt_labels,
               int64_t box_size) {
  require(pred_classes.dim() == 3 && pred_classes.size(2) > 0, classes_name,
          " must be (B, A, C) with C at least 1, got ", ShapeOf{pred_classes});
  const int64_t batch = pred_classes.size(0), count = pred_classes.size(1),
                classes = pred_classes.size(2);
  require(gt_labels.dim() == 2 && gt_labels.size(0) == batch, "gt_labels must be (", batch,
          ", G), got ", ShapeOf{gt_labels});
  const int64_t boxes = gt_labels.size(1);
  require(gt_labels.scalar_type() == ScalarType::Long, "gt_labels must be int64, got ",
          gt_labels.scalar_type());
  require_device(gt_labels, "gt_labels", pred_boxes);
  require(count <= kMaxCount && classes <= kMaxCount && boxes <= kMaxCount, classes_name,
          " and gt_labels must have at most 2^30 entries along an axis");
  return {
      .batch = batch,
      .predictions = int(count),
      .classes = int(classes),
      .boxes = int(boxes),
      .pred_boxes = view_of(pred_boxes, "pred_boxes", pred_boxes, {batch, count, box_size}),
      .pred_classes = view_of(pred_classes, classes_name, pred_boxes, {batch, count, classes}),
      .points = view_of(points, "points", pred_boxes, {count, 2}),
      .gt_boxes = view_of(gt_boxes, "gt_boxes", pred_boxes, {batch, boxes, box_size}),
      .gt_labels = static_cast<const int64_t*>(gt_labels.data_ptr()),
      .label_strides = {gt_labels.stride(0), gt_labels.stride(1)},
      .in_double = pred_boxes.scalar_type() == ScalarType::Double ||
                   gt_boxes.scalar_type() == ScalarType::Double,
  };
}

int ranking_length(int64_t value, const char* name) {
  require(value >= 1 && value <= kMaxRanked, name, " must be 1 to ", kMaxRanked, ", got ", value);
  return int(value);
}

double not_negative(double value, const char* name) {
  require(value >= 0 && value <= FLT_MAX, name, " must be finite and at least 0, got ", value);
  return value;
}

// Gives `scene` its outputs, and has `kernel(target, context)` fill them.
template <typename Kernel>
Outputs run(const Tensor& like, Scene& scene, Kernel kernel) {
  const Shape shape{scene.batch, scene.predictions};
  const Tensor gt_index = empty(like, shape, ScalarType::Long);
  const Tensor values =
      empty(like, shape, scene.in_double ? ScalarType::Double : ScalarType::Float);
  scene.gt_index = static_cast<int64_t*>(gt_index.data_ptr());
  scene.values = values.data_ptr();
  if (scene.batch * scene.predictions > 0) run_on(like, kernel);
  return {gt_index, values};
}

Outputs dynamic_k(Tensor pred_boxes, Tensor cls_logits, OptionalTensor obj_logits, Tensor points,
                  Tensor strides, Tensor gt_boxes, Tensor gt_labels, double radius,
                  bool uses_inside, bool soft_labels, double iou_floor, int64_t top_m,
                  double keep_fraction) {
  Scene scene = scene_of(pred_boxes, cls_logits, "cls_logits", points, gt_boxes, gt_labels, 4);
  scene.strides = view_of(strides, "strides", pred_boxes, {scene.predictions});
  if (obj_logits) {
    const View view =
        view_of(*obj_logits, "obj_logits", pred_boxes, {scene.batch, scene.predictions});
    if (!soft_labels) scene.obj_logits = view;
  }
  require(iou_floor >= FLT_MIN && iou_floor <= 1, "iou_floor must be above 0 and at most 1, got ",
          iou_floor);
  require(keep_fraction > 0 && keep_fraction <= 1,
          "keep_fraction must be above 0 and at most 1, got ", keep_fraction);
  const DynamicK options{
      .radius = not_negative(radius, "radius"),
      .uses_inside = uses_inside,
      .soft_labels = soft_labels,
      .iou_floor = iou_floor,
      .top_m = ranking_length(top_m, "top_m"),
      .keep = keep_fraction < 1 ? int(std::ceil(keep_fraction * scene.predictions)) : -1,
  };
  return run(pred_boxes, scene, [&](auto target, Context& context) {
    dynamic_k_assign<target.value>(scene, options, context);
  });
}

Outputs task_aligned(Tensor pred_boxes, Tensor cls_scores, Tensor points, Tensor gt_boxes,
                     Tensor gt_labels, int64_t top_k, std::optional<int64_t> keep_k, double alpha,
                     double beta, double min_side, double eps) {
  const TaskAligned options{
      .rotated = pred_boxes.dim() == 3 && pred_boxes.size(2) == 5,
      .top_k = ranking_length(top_k, "top_k"),
      .keep_k = keep_k ? ranking_length(*keep_k, "keep_k") : 0,
      .alpha = not_negative(alpha, "alpha"),
      .beta = not_negative(beta, "beta"),
      .min_side = not_negative(min_side, "min_side"),
      .eps = not_negative(eps, "eps"),
  };
  Scene scene = scene_of(pred_boxes, cls_scores, "cls_scores", points, gt_boxes, gt_labels,
                         options.rotated ? 5 : 4);
  return run(pred_boxes, scene, [&](auto target, Context& context) {
    task_aligned_assign<target.value>(scene, options, context);
  });
}

}  // namespace

FRACCONV_REGISTER(library) {
  library.impl("dynamic_k_assign", TORCH_BOX(&dynamic_k));
  library.impl("task_aligned_assign", TORCH_BOX(&task_aligned));
}

}  // namespace fracconv

// The assignment's kernel interface. Defined by dynamic_k_assign() in fracconv/reference/assign.py.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// In the order of RULES in fracconv/checks.py.
enum class Rule { yolox, mmdet, rtmdet };

constexpr int kMaxTopM = 64;

// A floating-point tensor of up to three dimensions, read in place whatever its strides.
struct View {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t strides[3] = {};

  template <typename Real>
  FRACCONV_INLINE Real at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return load_as<Real>(data, dtype, i * strides[0] + j * strides[1] + k * strides[2]);
  }
};

struct AssignParams {
  View pred_boxes, cls_logits, obj_logits, points, strides, gt_boxes;  // obj_logits may be absent.
  const int64_t* gt_labels;
  int64_t label_strides[2];
  int64_t batch;
  int predictions, classes, boxes;
  Rule rule;
  int top_m;
  int keep;  // How many predictions the pre-filter keeps, or -1 without it.
  bool in_double;
  int64_t* gt_index;
  void* iou;

  FRACCONV_INLINE int64_t label(int64_t image, int box) const {
    return gt_labels[image * label_strides[0] + box * label_strides[1]];
  }
};

template <Target target>
void dynamic_k_assign(const AssignParams& params, Context& context);

}  // namespace fracconv

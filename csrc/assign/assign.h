// The kernel interface of the two assignments, which fracconv/reference/assign.py and
// task_aligned.py define. Both have the same outline:
//
//   1. Each box finds the predictions that it may take. All of an image's together are its pool.
//   2. Each box ranks them, and claims the best few.
//   3. A prediction with several claims is contested, and goes to one box.
//
// Equal predictions must get equal costs, so that the lower index wins. These files are therefore
// built without automatic fused multiply-adds, which a compiler places differently in each inlined
// copy of a formula.
#pragma once

#include "common/kernel.h"

namespace fracconv {

// The longest ranking that a box keeps, on the stack or in shared memory.
constexpr int kMaxRanked = 64;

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

// The tensors of one call.
struct Scene {
  int64_t batch;
  int predictions, classes, boxes;
  View pred_boxes;
  View pred_classes;  // Logits for dynamic-k, scores for task-aligned.
  View points, gt_boxes;
  View obj_logits, strides;  // Dynamic-k only, and even there the first may be absent.
  const int64_t* gt_labels;
  int64_t label_strides[2];
  bool in_double;
  // The outputs, both (batch, predictions). The values are IoUs or targets.
  int64_t* gt_index;
  void* values;

  FRACCONV_INLINE int64_t label(int64_t image, int row) const {
    return gt_labels[image * label_strides[0] + row * label_strides[1]];
  }
};

// The fields are explained, and given their values, in fracconv/assign_options.py.
struct DynamicK {
  double radius;
  bool uses_inside, soft_labels;
  double iou_floor;
  int top_m;
  int keep;  // How many predictions the pre-filter keeps, or -1 without it.
};

struct TaskAligned {
  bool rotated;
  int top_k;
  int keep_k;  // 0 keeps all of a box's positives.
  double alpha, beta, min_side, eps;
};

template <Target target>
void dynamic_k_assign(const Scene& scene, const DynamicK& options, Context& context);

template <Target target>
void task_aligned_assign(const Scene& scene, const TaskAligned& options, Context& context);

}  // namespace fracconv

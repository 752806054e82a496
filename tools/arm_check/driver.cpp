// Runs one CPU kernel without torch, in place of its binding: driver OP NAME=VALUE...
//
// A value is a number, or for a tensor `dtype channels_last sizes...`. A tensor's elements are in
// the file NAME, which is mapped into memory, so that the kernel's results land there too.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "assign/assign.h"
#include "common/cpu/runtime.h"
#include "conv/conv.h"
#include "norm/norm.h"
#include "simam/simam.h"

namespace fracconv {

// What common/cpu/runtime.cpp provides on top of torch.
int64_t thread_count() { return 3; }

void run_ranges(int64_t count, int64_t grain, void (*run)(int64_t, int64_t, void*), void* body) {
  static const std::thread::id main_thread = std::this_thread::get_id();
  if (std::this_thread::get_id() != main_thread) return run(0, count, body);
  const int64_t parts = std::min(thread_count(), ceil_div(count, std::max<int64_t>(grain, 1)));
  std::vector<std::thread> threads;
  for (int64_t part = 0; part < parts; ++part)
    threads.emplace_back(run, cut(count, parts, part), cut(count, parts, part + 1), body);
  for (std::thread& thread : threads) thread.join();
}

Block borrow_block(size_t bytes) {
  return {.data = bytes ? aligned_alloc(64, round_up(bytes, 64)) : nullptr, .bytes = bytes};
}
void return_block(Block block) { free(block.data); }

namespace {

constexpr Target kArm = Target::baseline;

struct NoContext final : Context {
  void* allocate(int64_t) override { abort(); }
} context;

std::map<std::string, std::string> arguments;

double number(const std::string& name) { return std::stod(arguments.at(name)); }

// Sizes that the tensor lacks, after its last, are 1.
Map map(const std::string& name) {
  if (!arguments.contains(name)) return {};
  const std::map<std::string, DType> types{{"float32", DType::float32},
                                           {"float64", DType::float64},
                                           {"float16", DType::float16},
                                           {"bfloat16", DType::bfloat16},
                                           {"int64", DType::float64}};  // Only its data is used.
  std::istringstream words(arguments.at(name) + " 1 1 1");
  std::string type;
  Map found;
  words >> type >> found.channels_last;
  words >> found.batch >> found.channels >> found.height >> found.width;
  found.dtype = types.at(type);
  const int file = open(name.c_str(), O_RDWR);
  found.data = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return found;
}

View view(const std::string& name) {
  const Map found = map(name);
  return {.data = found.data,
          .dtype = found.dtype,
          .strides = {found.image_size(), found.pixels(), found.width}};
}

void run_conv() {
  const Map input = map("input"), weight = map("weight");
  ConvParams params{
      .geometry = {.taps = {int(weight.height), int(weight.width)},
                   .stride = {int(number("stride")), int(number("stride"))},
                   .side = {int(input.height), int(input.width)},
                   .field = {.fixed = {}, .data = map("field").data, .dtype = DType::float64}},
      .groups = int64_t(number("groups")),
      .input = input,
      .weight = weight,
      .output = map("output"),
      .bias = map("bias").data};
  conv_forward<kArm>(params, context);
  params.output = map("grad_output");
  params.grad_input = map("grad_input"), params.grad_weight = map("grad_weight");
  params.grad_field = map("grad_field").as<double>();
  conv_backward<kArm>(params, context);
}

void run_simam() {
  SimamParams params{.input = map("input"),
                     .result = map("output"),
                     .stats = map("stats").data,
                     .e_lambda = number("e_lambda")};
  simam<kArm>(params, context);
  params.grad_output = map("grad_output"), params.result = map("grad_input");
  simam<kArm>(params, context);
}

void run_norm() {
  NormParams params{.input = map("input"),
                    .result = map("output"),
                    .weight = map("weight"),
                    .bias = map("bias"),
                    .mean = map("mean"),
                    .variance = map("variance"),
                    .eps = number("eps")};
  batch_norm_silu<kArm>(params, context);
  params.grad_output = map("grad_output"), params.result = map("grad_input");
  params.grad_weight = map("grad_weight"), params.grad_bias = map("grad_bias");
  batch_norm_silu<kArm>(params, context);
}

Scene scene(const std::string& classes_name) {
  const Map classes = map(classes_name), labels = map("gt_labels"), values = map("values");
  return {.batch = classes.batch,
          .predictions = int(classes.channels),
          .classes = int(classes.height),
          .boxes = int(labels.channels),
          .pred_boxes = view("pred_boxes"),
          .pred_classes = view(classes_name),
          .points = view("points"),
          .gt_boxes = view("gt_boxes"),
          .obj_logits = view("obj_logits"),
          .strides = view("strides"),
          .gt_labels = labels.as<int64_t>(),
          .label_strides = {labels.channels, 1},
          .in_double = values.dtype == DType::float64,
          .gt_index = map("gt_index").as<int64_t>(),
          .values = values.data};
}

void run_dynamic_k() {
  const DynamicK options{.radius = number("radius"),
                         .uses_inside = number("uses_inside") != 0,
                         .soft_labels = number("soft_labels") != 0,
                         .iou_floor = number("iou_floor"),
                         .top_m = int(number("top_m")),
                         .keep = -1};
  dynamic_k_assign<kArm>(scene("cls_logits"), options, context);
}

void run_task_aligned() {
  const TaskAligned options{.rotated = map("pred_boxes").height == 5,
                            .top_k = int(number("top_k")),
                            .keep_k = 0,
                            .alpha = number("alpha"),
                            .beta = number("beta"),
                            .min_side = number("min_side"),
                            .eps = number("eps")};
  task_aligned_assign<kArm>(scene("cls_scores"), options, context);
}

}  // namespace
}  // namespace fracconv

int main(int count, char** words) {
  using namespace fracconv;
  for (int index = 2; index < count; ++index) {
    const std::string word = words[index];
    arguments[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const std::map<std::string, void (*)()> ops{{"conv", run_conv},
                                              {"simam", run_simam},
                                              {"norm", run_norm},
                                              {"dynamic_k", run_dynamic_k},
                                              {"task_aligned", run_task_aligned}};
  ops.at(words[1])();
}

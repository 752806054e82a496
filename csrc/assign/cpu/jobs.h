// How threads share an assignment on the CPU. A job is the work on one image, and goes in steps.
//
// Threads take whole images as long as there is one for each. The images that are left over go
// through the steps together, and all threads share each step.
#pragma once

#include <deque>

#include "assign/cpu/pool.h"

namespace fracconv::FRACCONV_ISA {

// A step that cannot be cut finer than an image. `cost` is that of one.
template <typename Job, typename Step>
void each_job(std::deque<Job>& jobs, int64_t cost, Step step) {
  share_out(jobs.size(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) step(jobs[index]);
  });
}

// A step on `count_of(job)` items of each job: calls `step(job, begin, end)` to cover them.
template <typename Job, typename CountOf, typename Step>
void each_item(std::deque<Job>& jobs, int64_t cost, CountOf count_of, Step step) {
  int64_t total = 0;
  for (const Job& job : jobs) total += count_of(job);
  share_out(total, cost, [&](int64_t begin, int64_t end) {
    for (Job& job : jobs) {
      const int64_t count = count_of(job), first = std::max<int64_t>(begin, 0);
      if (first < std::min(end, count)) step(job, first, std::min(end, count));
      begin -= count, end -= count;
    }
  });
}

// Makes a `Job(scene, image, shared...)` for each image, and hands them to `Job::run`.
template <typename Job, typename... Shared>
void run_jobs(const Scene& scene, Shared&... shared) {
  const auto run = [&](int64_t begin, int64_t end) {
    std::deque<Job> jobs;
    for (int64_t image = begin; image < end; ++image) jobs.emplace_back(scene, image, shared...);
    if (begin < end) Job::run(jobs);
  };
  const int64_t whole = scene.batch - scene.batch % thread_count();
  share_out(whole, scene.predictions + kBoxCost * scene.boxes, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) run(image, image + 1);
  });
  run(whole, scene.batch);
}

// One image's part of the results.
template <typename Real>
struct Outputs {
  int64_t* gt_index;
  Real* values;

  Outputs(const Scene& scene, int64_t image)
      : gt_index(scene.gt_index + image * scene.predictions),
        values(static_cast<Real*>(scene.values) + image * scene.predictions) {}

  void mark_background(int64_t begin, int64_t end) const {
    std::fill(gt_index + begin, gt_index + end, -1);
    std::fill(values + begin, values + end, Real(0));
  }
};

}  // namespace fracconv::FRACCONV_ISA

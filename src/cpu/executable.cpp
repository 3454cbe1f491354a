#include "cpu/executable.h"

#include <algorithm>
#include <exception>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "cpu/scratch_plan.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

StagePtr make_stage(const StageContext& context, const OpGroup& group) {
  switch (group.kind) {
    case StageKind::kLinear: return make_linear(context, group.ops);
    case StageKind::kGatedLinear: return make_gated_linear(context, group.ops);
    case StageKind::kRotaryKvWrite: return make_rotary_kv_write(context, group.ops[0]);
    case StageKind::kAttention: return make_attention(context, group.ops[0]);
    case StageKind::kCollective: return make_collective(context, group.ops[0]);
    case StageKind::kSample: return make_sample(context, group.ops[0]);
    case StageKind::kRowwise: break;
  }
  return make_rowwise(context, group.ops);
}

class CpuExecutable : public Executable {
 public:
  CpuExecutable(const Program& program, const CompileOptions& options, const KernelSet& kernels,
                const Memory& memory, ThreadTeam& team)
      : team_(team),
        eager_(options.eager),
        max_rows_(program.max_rows),
        rank_(program.rank),
        group_size_(program.group_size) {
    const std::vector<OpGroup> groups = group_ops(program, eager_);
    const std::vector<Matrix> matrices = allocate_values(program, plan_scratch(program, groups));
    const StageContext context{program, kernels, memory, matrices, options.group, team.size()};
    for (const OpGroup& group : groups) stages_.push_back(make_stage(context, group));
    chain_prefetches();
    allocate_thread_scratch();
    segments_.reserve(max_rows_);
  }

  void launch(const Batch& batch) override {
    check_invariant(batch.rows() <= max_rows_, "a batch fits its program");
    cut_segments(batch);
    const Step step{batch, segments_, even_share(batch.rows(), group_size_, rank_)};
    const std::span<const StagePtr> stages = stages_;
    if (eager_) {
      for (size_t i = 0; i < stages.size(); ++i) run(step, stages.subspan(i, 1));
    } else {
      run(step, stages);
    }
  }

 private:
  std::vector<Matrix> allocate_values(const Program& program, const ScratchPlan& plan) {
    values_.emplace(plan.bytes).commit(0, plan.bytes);
    std::vector<Matrix> matrices;
    matrices.reserve(plan.placements.size());
    for (const auto& [offset, stride] : plan.placements) {
      matrices.push_back({values_->data() + offset, stride, program.values[matrices.size()]});
    }
    return matrices;
  }

  void chain_prefetches() {
    std::span<const std::byte> next;
    for (const StagePtr& stage : std::views::reverse(stages_)) {
      stage->prefetch_afterwards(next);
      if (!stage->first_weights().empty()) next = stage->first_weights();
    }
  }

  void allocate_thread_scratch() {
    // A page apart, or one core's hardware prefetcher would pull in another's lines.
    constexpr size_t kPage = 4096;
    for (const StagePtr& stage : stages_) {
      const size_t bytes = round_up(stage->scratch_floats() * sizeof(float), kPage);
      thread_scratch_stride_ = std::max(thread_scratch_stride_, bytes);
    }
    const size_t bytes = thread_scratch_stride_ * team_.size();
    thread_scratch_.emplace(bytes).commit(0, bytes);
  }

  void cut_segments(const Batch& batch) {
    segments_.clear();
    for (Chunk rest : batch.chunks) {
      while (rest.rows > 0) {
        Chunk& segment = segments_.emplace_back(rest);
        segment.rows = std::min(rest.rows, kBlockTokens - rest.position % kBlockTokens);
        rest.first_row += segment.rows;
        rest.position += segment.rows;
        rest.rows -= segment.rows;
      }
    }
  }

  void run(const Step& step, std::span<const StagePtr> stages) {
    const auto job = [&](ThreadTeam::Member& member) {
      std::byte* scratch = thread_scratch_->data() + member.index() * thread_scratch_stride_;
      for (const StagePtr& stage : stages) {
        if (&stage != stages.data()) member.barrier();
        run_stage(*stage, step, member, reinterpret_cast<float*>(scratch));
      }
    };
    team_.run(std::cref(job));
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  // After a failure the members skip the work but still meet at every barrier, so none is left
  // waiting.
  void run_stage(Stage& stage, const Step& step, ThreadTeam::Member& member, float* scratch) {
    if (failed_.load(std::memory_order_relaxed)) return;
    try {
      stage.run(step, member, scratch);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  ThreadTeam& team_;
  bool eager_;
  int max_rows_;
  int rank_;
  int group_size_;
  std::optional<Mapping> values_;
  std::optional<Mapping> thread_scratch_;
  size_t thread_scratch_stride_ = 0;
  std::vector<StagePtr> stages_;
  std::vector<Chunk> segments_;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace

std::unique_ptr<Executable> compile(const Program& program, const CompileOptions& options,
                                    const KernelSet& kernels, const Memory& memory,
                                    ThreadTeam& team) {
  return std::make_unique<CpuExecutable>(program, options, kernels, memory, team);
}

}  // namespace lockstep::cpu

#include "cpu/executable.h"

#include <algorithm>
#include <exception>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "cpu/runtime/prefetch.h"
#include "cpu/scratch_plan.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

using Clock = std::chrono::steady_clock;

void add_group(const StageContext& context, OpGroup group, Stages& stages) {
  const Op& op = group[0];
  if (is_rowwise(op)) return stages.push_back(make_rowwise(context, group));
  if (op.is<op::Linear>()) return add_linear(context, group, stages);
  if (op.is_collective()) return stages.push_back(make_collective(context, op));
  const auto add = [&](const auto& kind) {
    if constexpr (requires { add_stages(context, op, kind, stages); }) {
      add_stages(context, op, kind, stages);
    } else {
      refuse_op("cpu", kind);
    }
  };
  std::visit(add, op.operation);
}

class CpuExecutable : public Executable {
 public:
  CpuExecutable(const Program& program, const CompileOptions& options, const KernelSet& kernels,
                const Memory& memory, ThreadTeam& team)
      : team_(team),
        eager_(options.eager),
        on_op_(options.on_op),
        max_rows_(program.max_rows),
        rank_(program.rank),
        group_size_(program.group_size),
        index_(max_rows_, kernels.float32_tiles.max_rows, team.size()) {
    const std::vector<OpGroup> groups = group_ops(program, eager_);
    const ScratchPlan plan = plan_scratch(program, groups);
    const std::vector<Matrix> matrices = allocate_values(program, plan);
    const StageContext context{program,    options,  kernels,
                               memory,     matrices, values_->data() + plan.workspace_offset,
                               team.size()};
    for (const OpGroup group : groups) add_group(context, group, stages_);
    starts_.resize(stages_.size() + 1);
    chain_prefetches();
    allocate_thread_scratch();
  }

  void launch(const Batch& batch) override {
    check_invariant(batch.rows() <= max_rows_, "a batch fits its program");
    index_.index(batch);
    const Launch launch{batch, index_, rank_, group_size_};
    const std::span<const StagePtr> stages = stages_;
    if (eager_) {
      for (size_t i = 0; i < stages.size(); ++i) run(launch, stages.subspan(i, 1));
    } else {
      run(launch, stages);
    }
    starts_.back() = Clock::now();
    for (size_t i = 0; on_op_ && i < stages.size(); ++i) {
      on_op_({stages[i]->name(), starts_[i], starts_[i + 1], stages[i]->work(launch)});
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
    const Stage* next = nullptr;
    for (const StagePtr& stage : std::views::reverse(stages_)) {
      if (next != nullptr) stage->prefetch_afterwards(*next);
      if (!stage->first_weights(0).empty()) next = stage.get();
    }
  }

  void allocate_thread_scratch() {
    // A page apart, or one core's hardware prefetcher would pull in another's lines.
    for (const StagePtr& stage : stages_) {
      const size_t bytes = round_up(stage->scratch_floats() * sizeof(float), kPageBytes);
      thread_scratch_stride_ = std::max(thread_scratch_stride_, bytes);
    }
    const size_t bytes = thread_scratch_stride_ * team_.size();
    thread_scratch_.emplace(bytes).commit(0, bytes);
  }

  void run(const Launch& launch, std::span<const StagePtr> stages) {
    const auto job = [&](ThreadTeam::Member& member) {
      std::byte* scratch = thread_scratch_->data() + member.index() * thread_scratch_stride_;
      for (const StagePtr& stage : stages) {
        if (&stage != stages.data()) member.barrier();
        if (member.index() == 0) starts_[&stage - stages_.data()] = Clock::now();
        run_stage(*stage, launch, member, reinterpret_cast<float*>(scratch));
      }
    };
    team_.run(std::cref(job));
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  // After a failure the members skip the work but still meet at every barrier, so none is left
  // waiting.
  void run_stage(Stage& stage, const Launch& launch, ThreadTeam::Member& member, float* scratch) {
    if (failed_.load(std::memory_order_relaxed)) return;
    try {
      stage.run(launch, member, scratch);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  ThreadTeam& team_;
  bool eager_;
  std::function<void(const OpRecord&)> on_op_;
  int max_rows_;
  int rank_;
  int group_size_;
  BatchIndex index_;
  std::optional<Mapping> values_;
  std::optional<Mapping> thread_scratch_;
  size_t thread_scratch_stride_ = 0;
  Stages stages_;
  std::vector<Clock::time_point> starts_;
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

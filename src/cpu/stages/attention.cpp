#include <algorithm>

#include "cpu/stages/kv_view.h"
#include "cpu/stages/query_bundle.h"

namespace lockstep::cpu {
namespace {

// Causal attention over the cache. A task is one cohort of rows and one KV head.
class AttentionStage : public Stage {
 public:
  AttentionStage(const StageContext& context, const op::PagedAttention& attention, const Matrix& in,
                 const Matrix& out)
      : kernels_(context.kernels),
        attention_(attention),
        kv_(context.memory, attention.cache),
        sinks_(attention.sinks ? context.vector(*attention.sinks) : nullptr),
        in_(in),
        out_(out) {}

  size_t scratch_floats() const override { return QueryBundle::scratch_floats(kv_.layout); }
  std::string_view name() const override { return "attention"; }

  // A block that several sequences share counts for each.
  Work work(const Launch& launch) const override {
    double keys = 0;
    double pairs = 0;
    for (const Chunk& chunk : launch.batch.chunks) {
      const int32_t middle = chunk.position + chunk.rows / 2;
      keys += chunk.position + chunk.rows - first_key(chunk.position, kv_.cache.window);
      pairs += chunk.rows *
               (chunk.position + (chunk.rows + 1) / 2.0 - first_key(middle, kv_.cache.window));
    }
    const auto block_bytes = static_cast<double>(kv_.cache.heads * kv_.layout.head_bytes());
    return {2 * pairs * static_cast<double>(in_.type.width + out_.type.width),
            keys * block_bytes / kBlockTokens};
  }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int heads = kv_.cache.heads;
    const std::span<const Range> cohorts = launch.index.cohorts();
    const int64_t tasks = std::ssize(cohorts) * heads;
    member.for_each(tasks, [&](int64_t task) {
      const int64_t next = std::min(task + 1, tasks - 1);
      attend(launch.index, cohorts[task / heads], task % heads,
             first_blocks(launch.index, cohorts[next / heads], next % heads), scratch);
    });
  }

 private:
  // This rank's query heads that read one of its KV heads.
  Range query_heads(int64_t kv_head) const {
    const int64_t first = kv_head * attention_.group_size - attention_.first_head;
    const int64_t heads = in_.type.width / kv_.cache.head_dim;
    return {std::max<int64_t>(first, 0), std::min(first + attention_.group_size, heads)};
  }

  KvHead cached(int64_t kv_head) const {
    return {kv_.base + kv_head * kv_.layout.head_bytes(), kv_.cache.block_stride};
  }

  HeadBlocks first_blocks(const BatchIndex& index, Range rows, int64_t kv_head) const {
    const Sight sight = index.sight(rows.begin, kv_.cache.window);
    return {cached(kv_head), sight.table, sight.blocks_in(sight.first / kSpanTokens)};
  }

  void attend(const BatchIndex& index, Range rows, int64_t kv_head, const HeadBlocks& afterwards,
              float* scratch) const {
    const Range heads = query_heads(kv_head);
    const int64_t queries = rows.size() * heads.size();
    const int64_t bundle_count = ceil_div(queries, QueryBundle::kCapacity);
    for (int64_t i = 0; i < bundle_count; ++i) {
      QueryBundle bundle(kernels_, kv_.layout, {attention_.scale, attention_.soft_cap}, scratch);
      const Range share = even_share(queries, bundle_count, i);
      for (int64_t query = share.begin; query < share.end; ++query) {
        const int64_t row = rows.begin + query / heads.size();
        const int64_t head = heads.begin + query % heads.size();
        bundle.add_query(in_.at(row, head * kv_.cache.head_dim), index.sight(row, kv_.cache.window),
                         out_.at(row, head * kv_.layout.value_dim));
        if (sinks_ != nullptr) bundle.add_sink(sinks_[head]);
      }
      bundle.attend(cached(kv_head), afterwards);
    }
  }

  const KernelSet& kernels_;
  op::PagedAttention attention_;
  KvView kv_;
  const float* sinks_;
  Matrix in_;
  Matrix out_;
};

}  // namespace

StagePtr make_attention(const StageContext& context, const op::PagedAttention& attention,
                        const Matrix& queries, const Matrix& out) {
  return std::make_unique<AttentionStage>(context, attention, queries, out);
}

void add_stages(const StageContext& context, const Op& op, const op::PagedAttention& attention,
                Stages& stages) {
  stages.push_back(make_attention(context, attention, context.input(op), context.output(op)));
}

}  // namespace lockstep::cpu

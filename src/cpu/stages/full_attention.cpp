// Attention without a cache or a mask. The keys and values go into blocks in the workspace, and
// each query then reads them as if it came last.

#include <numeric>

#include "cpu/stages/query_bundle.h"

namespace lockstep::cpu {
namespace {

// Each head's blocks follow one another.
struct Blocks {
  Blocks(const Program& program, const Op& op, std::byte* memory)
      : attention(std::get<op::FullAttention>(op.operation)),
        layout({.dtype = program.type(*op.output).dtype, .head_dim = attention.head_dim}),
        heads(program.type(*op.output).width / attention.head_dim),
        per_head(ceil_div(program.max_rows, kBlockTokens)),
        base(memory) {}

  size_t bytes() const { return heads * per_head * layout.head_bytes(); }
  std::byte* at(int64_t head, int64_t index) const {
    return base + (head * per_head + index) * layout.head_bytes();
  }

  op::FullAttention attention;
  KvLayout layout;
  int64_t heads;
  int64_t per_head;
  std::byte* base;
};

// A task is one block of one head.
class BlockWriteStage : public Stage {
 public:
  BlockWriteStage(const StageContext& context, const Op& op)
      : kernels_(context.kernels),
        blocks_(context.program, op, context.workspace),
        keys_(context.input(op, 1)),
        values_(context.input(op, 2)) {}

  size_t scratch_floats() const override { return blocks_.layout.key_dim; }
  std::string_view name() const override { return "KV write"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int64_t rows = launch.batch.rows();
    const int64_t count = ceil_div(rows, kBlockTokens);
    member.for_each(blocks_.heads * count, [&](int64_t task) {
      const int64_t first = task % count * kBlockTokens;
      write(task / count, {first, std::min(first + kBlockTokens, rows)}, scratch);
    });
  }

 private:
  void write(int64_t head, Range rows, float* scratch) const {
    const KvLayout& layout = blocks_.layout;
    std::byte* const block = blocks_.at(head, rows.begin / kBlockTokens);
    auto* const rounded = reinterpret_cast<std::byte*>(scratch);
    const int64_t width = layout.key_dim;
    // What isn't written below: the slots of a short block, and the half lane of an odd head.
    if (rows.size() < kBlockTokens || width % 2 != 0)
      std::fill_n(block, layout.head_bytes(), std::byte{0});
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      kernels_.store(rounded, layout.dtype, keys_.row(row) + head * width, width);
      layout.write_key(block, row - rows.begin, rounded);
      kernels_.store(rounded, layout.dtype, values_.row(row) + head * width, width);
      layout.write_value(block, row - rows.begin, rounded);
    }
  }

  const KernelSet& kernels_;
  Blocks blocks_;
  Matrix keys_;
  Matrix values_;
};

// A task is one bundle of one head's queries.
class FullAttentionStage : public Stage {
 public:
  FullAttentionStage(const StageContext& context, const Op& op)
      : kernels_(context.kernels),
        blocks_(context.program, op, context.workspace),
        table_(blocks_.per_head),
        queries_(context.input(op, 0)),
        out_(context.output(op)) {
    std::iota(table_.begin(), table_.end(), 0);
  }

  size_t scratch_floats() const override {
    return QueryBundle::scratch_floats(blocks_.layout) + blocks_.layout.key_dim;
  }

  std::string_view name() const override { return "full attention"; }

  Work work(const Launch& launch) const override {
    const auto rows = static_cast<double>(launch.batch.rows());
    return {.flops = 4 * rows * rows * static_cast<double>(out_.type.width)};
  }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int64_t rows = launch.batch.rows();
    const int64_t count = ceil_div(rows, QueryBundle::kCapacity);
    member.for_each(blocks_.heads * count, [&](int64_t task) {
      attend(task / count, even_share(rows, count, task % count), rows, scratch);
    });
  }

 private:
  void attend(int64_t head, Range rows, int64_t keys, float* scratch) const {
    const KvLayout& layout = blocks_.layout;
    QueryBundle bundle(kernels_, layout, {blocks_.attention.scale}, scratch);
    auto* const rounded =
        reinterpret_cast<std::byte*>(scratch + QueryBundle::scratch_floats(layout));
    const int64_t column = head * layout.key_dim;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      kernels_.store(rounded, layout.dtype, queries_.row(row) + column, layout.key_dim);
      bundle.add_query(rounded, {table_.data(), 0, static_cast<int32_t>(keys - 1)},
                       out_.at(row, column));
    }
    const KvHead cached{blocks_.at(head, 0), layout.head_bytes()};
    bundle.attend(cached, {cached, table_.data(), {0, 1}});
  }

  const KernelSet& kernels_;
  Blocks blocks_;
  std::vector<int32_t> table_;
  Matrix queries_;
  Matrix out_;
};

}  // namespace

size_t workspace_bytes(const Program& program, const Op& op,
                       const op::FullAttention& /*attention*/) {
  return Blocks(program, op, nullptr).bytes();
}

void add_stages(const StageContext& context, const Op& op, const op::FullAttention& /*attention*/,
                Stages& stages) {
  stages.push_back(std::make_unique<BlockWriteStage>(context, op));
  stages.push_back(std::make_unique<FullAttentionStage>(context, op));
}

}  // namespace lockstep::cpu

// Latent attention in four stages: write the cache and split the queries; take their plain parts to
// the latent's space; attend, as if all heads were one group; and take the results back.

#include "cpu/stages/kv_view.h"

namespace lockstep::cpu {
namespace {

struct LatentBuffers {
  LatentBuffers(Workspace& workspace, const Program& program, const op::LatentAttention& attention)
      : plain_dim(attention.heads.front().to_latent.shape[1]) {
    const KvCache& cache = attention.cache;
    const int64_t heads = std::ssize(attention.heads);
    plain = workspace.take(program.max_rows, cache.dtype, heads * plain_dim);
    queries = workspace.take(program.max_rows, cache.dtype, heads * cache.head_dim);
    latents = workspace.take(program.max_rows, cache.dtype, heads * cache.latent_dim);
  }

  int64_t plain_dim;
  Matrix plain;
  Matrix queries;
  Matrix latents;
};

// A task is one segment, so no two write to one block.
class LatentWriteStage : public Stage {
 public:
  LatentWriteStage(const StageContext& context, const Op& op, const op::LatentAttention& attention,
                   const LatentBuffers& buffers)
      : kernels_(context.kernels),
        kv_(context.memory, attention.cache),
        heads_(std::ssize(attention.heads)),
        latent_dim_(attention.cache.latent_dim),
        rotary_dim_(attention.cache.head_dim - latent_dim_),
        rotates_neighbours_(attention.rotates_neighbours),
        norm_(context.resolve(attention.latent_norm)),
        queries_(context.input(op, 0)),
        keys_(context.input(op, 1)),
        angles_(context.input(op, 2)),
        buffers_(buffers) {}

  size_t scratch_floats() const override { return 2 * (latent_dim_ + rotary_dim_); }
  std::string_view name() const override { return "rotary, KV write"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    member.for_each(launch.index.segments().size(), [&](int64_t task) {
      const Chunk& segment = launch.index.segments()[task];
      std::byte* block = kv_.keys(launch.batch, segment, segment.position / kBlockTokens, 0);
      const size_t first_slot = segment.position % kBlockTokens;
      if (first_slot == 0) kv_.layout.clear_values(block);
      for (int64_t i = 0; i < segment.rows; ++i) {
        write_key(segment.first_row + i, block, first_slot + i, scratch);
        split_queries(segment.first_row + i, scratch);
      }
    });
  }

 private:
  // Neighbours are first moved half a head apart, in queries and keys alike, which no score
  // notices.
  void rotate(float* out, const float* x, int64_t row) const {
    if (rotates_neighbours_) {
      for (int64_t i = 0; i < rotary_dim_; ++i) out[i / 2 + i % 2 * rotary_dim_ / 2] = x[i];
      x = out;
    }
    kernels_.rotate(out, x, angles_.row(row), rotary_dim_);
  }

  void write_key(int64_t row, std::byte* block, size_t slot, float* scratch) const {
    kernels_.rms_norm(scratch, keys_.row(row), norm_, latent_dim_);
    rotate(scratch + latent_dim_, keys_.row(row) + latent_dim_, row);
    auto* const rounded = reinterpret_cast<std::byte*>(scratch + kv_.cache.head_dim);
    kernels_.store(rounded, kv_.cache.dtype, scratch, kv_.cache.head_dim);
    kv_.layout.write_key(block, slot, rounded);
  }

  void split_queries(int64_t row, float* scratch) const {
    const int64_t plain_dim = buffers_.plain_dim;
    for (int64_t head = 0; head < heads_; ++head) {
      const float* query = queries_.row(row) + head * (plain_dim + rotary_dim_);
      kernels_.store(buffers_.plain.at(row, head * plain_dim), kv_.cache.dtype, query, plain_dim);
      rotate(scratch, query + plain_dim, row);
      kernels_.store(buffers_.queries.at(row, head * kv_.cache.head_dim + latent_dim_),
                     kv_.cache.dtype, scratch, rotary_dim_);
    }
  }

  const KernelSet& kernels_;
  KvView kv_;
  int64_t heads_;
  int64_t latent_dim_;
  int64_t rotary_dim_;
  bool rotates_neighbours_;
  Norm norm_;
  Matrix queries_;
  Matrix keys_;
  Matrix angles_;
  LatentBuffers buffers_;
};

// Multiplies the start of each head's part of `in` into the start of its part of `out`.
StagePtr make_headwise(const StageContext& context, const op::LatentAttention& attention,
                       Weight op::LatentAttention::Head::* member, const Matrix& in,
                       const Matrix& out) {
  const int64_t heads = std::ssize(attention.heads);
  std::vector<Projection> projections;
  for (int64_t head = 0; head < heads; ++head) {
    const Weight& matrix = attention.heads[head].*member;
    projections.push_back({in.columns(head * in.type.width / heads, matrix.shape[1]),
                           {matrix},
                           out.columns(head * out.type.width / heads, matrix.shape[0])});
  }
  return make_projections(context, projections);
}

}  // namespace

size_t workspace_bytes(const Program& program, const Op& /*op*/,
                       const op::LatentAttention& attention) {
  if (attention.heads.empty()) return 0;
  Workspace workspace;
  const LatentBuffers buffers(workspace, program, attention);
  return workspace.bytes();
}

void add_stages(const StageContext& context, const Op& op, const op::LatentAttention& attention,
                Stages& stages) {
  using Head = op::LatentAttention::Head;
  if (attention.heads.empty()) return;
  Workspace workspace(context.workspace);
  const LatentBuffers buffers(workspace, context.program, attention);
  const op::PagedAttention one_group{.cache = attention.cache,
                                     .group_size = static_cast<int>(attention.heads.size()),
                                     .scale = attention.scale};
  stages.push_back(std::make_unique<LatentWriteStage>(context, op, attention, buffers));
  stages.push_back(
      make_headwise(context, attention, &Head::to_latent, buffers.plain, buffers.queries));
  stages.push_back(make_attention(context, one_group, buffers.queries, buffers.latents));
  stages.push_back(
      make_headwise(context, attention, &Head::from_latent, buffers.latents, context.output(op)));
}

}  // namespace lockstep::cpu

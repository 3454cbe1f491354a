#include "cpu/runtime/prefetch.h"
#include "cpu/stages/kv_view.h"

namespace lockstep::cpu {
namespace {

// A task reads a short run of each row, which the hardware does not foresee. A prefetch past the
// last row does no harm.
constexpr int64_t kRowsAhead = 4;

// A task is one segment and one KV head, with a share of the query heads. No two write to one
// panel.
class RotaryKvWriteStage : public Stage {
 public:
  RotaryKvWriteStage(const StageContext& context, const Op& op, const op::RotaryKvWrite& write)
      : kernels_(context.kernels),
        kv_(context.memory, write.cache),
        head_dim_(write.cache.head_dim),
        queries_(context.input(op, 0)),
        keys_(context.input(op, 1)),
        values_(context.input(op, 2)),
        angles_(op.inputs.size() > 3 ? context.input(op, 3) : Matrix()),
        out_(context.output(op)),
        query_norm_(write.query_norm ? context.resolve(*write.query_norm) : Norm()),
        key_norm_(write.key_norm ? context.resolve(*write.key_norm) : Norm()) {}

  size_t scratch_floats() const override { return 2 * head_dim_; }

  std::string_view name() const override { return "rotary, KV write"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int heads = kv_.cache.heads;
    const std::span<const Chunk> segments = launch.index.segments();
    const int64_t tasks = std::ssize(segments) * heads;
    const auto panels_of = [&](int64_t task) {
      const Chunk& segment = segments[task / heads];
      return kv_.keys(launch.batch, segment, segment.position / kBlockTokens, task % heads);
    };
    member.for_each(tasks, [&](int64_t task) {
      const int64_t next = std::min(task + 1, tasks - 1);
      kv_.layout.claim_slots(panels_of(next), segments[next / heads].position % kBlockTokens,
                             segments[next / heads].rows);
      const Chunk& segment = segments[task / heads];
      const int64_t head = task % heads;
      rotate_queries(segment, even_share(out_.type.width / head_dim_, heads, head), scratch);
      write_cache(segment, head, panels_of(task), scratch);
    });
  }

 private:
  void rotate(float* out, const Matrix& in, const Norm& norm, int64_t row, int64_t head) const {
    const float* x = in.row(row) + head * head_dim_;
    if (norm.scale != nullptr) {
      kernels_.rms_norm(out, x, norm, head_dim_);
      x = out;
    }
    const int64_t turned = angles_.type.width;
    if (x != out) std::copy(x + turned, x + head_dim_, out + turned);
    kernels_.rotate(out, x, angles_.row(row), turned);
  }

  [[gnu::always_inline]] void prefetch_ahead(const Matrix& in, int64_t row, Range heads) const {
    prefetch_for_reading(in.at(row + kRowsAhead, heads.begin * head_dim_),
                         heads.size() * head_dim_ * sizeof(float));
  }

  void rotate_queries(const Chunk& segment, Range heads, float* scratch) const {
    for (int64_t row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      prefetch_ahead(queries_, row, heads);
      prefetch_for_writing(out_.at(row + kRowsAhead, heads.begin * head_dim_),
                           row_bytes(out_.type.dtype, heads.size() * head_dim_));
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        rotate(scratch, queries_, query_norm_, row, head);
        kernels_.store(out_.at(row, head * head_dim_), out_.type.dtype, scratch, head_dim_);
      }
    }
  }

  void write_cache(const Chunk& segment, int64_t head, std::byte* panels, float* scratch) const {
    const size_t first_slot = segment.position % kBlockTokens;
    if (first_slot == 0) kv_.layout.clear_values(panels);
    auto* const rounded = reinterpret_cast<std::byte*>(scratch + head_dim_);
    for (int64_t i = 0; i < segment.rows; ++i) {
      const int64_t row = segment.first_row + i;
      prefetch_ahead(keys_, row, {head, head + 1});
      prefetch_ahead(values_, row, {head, head + 1});
      rotate(scratch, keys_, key_norm_, row, head);
      kernels_.store(rounded, kv_.cache.dtype, scratch, head_dim_);
      kv_.layout.write_key(panels, first_slot + i, rounded);
      kernels_.store(rounded, kv_.cache.dtype, values_.row(row) + head * head_dim_, head_dim_);
      kv_.layout.write_value(panels, first_slot + i, rounded);
    }
  }

  const KernelSet& kernels_;
  KvView kv_;
  size_t head_dim_;
  Matrix queries_;
  Matrix keys_;
  Matrix values_;
  Matrix angles_;
  Matrix out_;
  Norm query_norm_;
  Norm key_norm_;
};

}  // namespace

void add_stages(const StageContext& context, const Op& op, const op::RotaryKvWrite& write,
                Stages& stages) {
  stages.push_back(std::make_unique<RotaryKvWriteStage>(context, op, write));
}

}  // namespace lockstep::cpu

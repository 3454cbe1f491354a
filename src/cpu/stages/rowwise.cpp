#include <algorithm>
#include <functional>
#include <vector>

#include "base/error.h"
#include "cpu/kernels/expert_router.h"
#include "cpu/layout/packing.h"
#include "cpu/stages/stage.h"
#include "lockstep/plugin/scalar_math.h"
#include "tensor/half.h"

namespace lockstep::cpu {
namespace {

using RowFunction = std::function<void(const Launch&, int64_t row, float* scratch)>;

// Turns an op into the function that computes one of its rows. `scratch` has room for a row of
// float32. An overload here is all that a new op of this kind needs.
struct RowCompiler {
  const StageContext& context;
  const Op& op;

  RowFunction operator()(const op::Embed& embed) const {
    const std::byte* table = context.memory.address(embed.table.location);
    const auto* slots = embed.slots ? context.memory.address<TokenSlot>(*embed.slots) : nullptr;
    return
        [embed, table, slots, out = context.output(op)](const Launch& launch, int64_t row, float*) {
          const int64_t index = resolve_token(launch.batch.tokens[row], slots) - embed.first_token;
          if (index < 0 || index >= embed.table.shape[0]) {
            std::fill_n(out.row(row), out.type.width, -0.0F);
            return;
          }
          const Box box{{index, 0}, {1, out.type.width}};
          unpack(table, embed.table, box,
                 TensorView::contiguous(out.row(row), Dtype::kF32, box.extent));
        };
  }

  RowFunction operator()(const op::Add& /*add*/) const {
    return [&kernels = context.kernels, a = context.input(op, 0), b = context.input(op, 1),
            out = context.output(op)](const Launch&, int64_t row, float*) {
      kernels.add(out.row(row), a.row(row), b.row(row), out.type.width);
    };
  }

  RowFunction operator()(const op::Scale& scale) const {
    return [&kernels = context.kernels, scale, in = context.input(op), out = context.output(op)](
               const Launch&, int64_t row, float*) {
      std::copy_n(in.row(row), out.type.width, out.row(row));
      kernels.scale(out.row(row), scale.factor, out.type.width);
    };
  }

  RowFunction operator()(const op::Concat& /*concat*/) const {
    return [a = context.input(op, 0), b = context.input(op, 1), out = context.output(op)](
               const Launch&, int64_t row, float*) {
      std::copy(a.at(row, 0), a.at(row, a.type.width), out.at(row, 0));
      std::copy(b.at(row, 0), b.at(row, b.type.width), out.at(row, a.type.width));
    };
  }

  RowFunction operator()(const op::Cast& /*cast*/) const {
    return [&kernels = context.kernels, in = context.input(op), out = context.output(op)](
               const Launch&, int64_t row, float*) {
      kernels.store(out.row(row), out.type.dtype, in.row(row), out.type.width);
    };
  }

  RowFunction operator()(const op::Quantize& /*quantize*/) const {
    return [&kernels = context.kernels, in = context.input(op), out = context.output(op)](
               const Launch&, int64_t row, float*) {
      kernels.quantize(out.row<Int8Block>(row), in.at(row, 0), in.type.dtype, in.type.width);
    };
  }

  RowFunction operator()(const op::Route& route) const {
    const float* bias = route.bias ? context.memory.address<float>(route.bias->location) : nullptr;
    const Matrix& in = context.input(op);
    return [router = ExpertRouter(context.kernels, route, bias, in.type.width), in,
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      router.route(in.row(row), out.row(row), scratch);
    };
  }

  RowFunction operator()(const op::SelectRows& /*select*/) const {
    return [in = context.input(op), out = context.output(op)](const Launch& launch, int64_t row,
                                                              float*) {
      std::copy_n(in.row(launch.batch.output_rows[row]), in.type.width, out.row(row));
    };
  }

  RowFunction operator()(const op::RmsNorm& norm) const {
    return [&kernels = context.kernels, resolved = context.resolve(norm), in = context.input(op),
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      kernels.rms_norm(scratch, in.row(row), resolved, out.type.width);
      kernels.store(out.row(row), out.type.dtype, scratch, out.type.width);
    };
  }

  RowFunction operator()(const op::LayerNorm& norm) const {
    const float* scale = context.memory.address<float>(norm.scale.location);
    const float* bias = context.memory.address<float>(norm.bias.location);
    return [&kernels = context.kernels, scale, bias, epsilon = norm.epsilon, in = context.input(op),
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      kernels.center(scratch, in.row(row), out.type.width);
      kernels.rms_norm(scratch, scratch, {scale, epsilon}, out.type.width);
      kernels.add(scratch, scratch, bias, out.type.width);
      kernels.store(out.row(row), out.type.dtype, scratch, out.type.width);
    };
  }

  RowFunction operator()(const op::Gelu& /*activation*/) const {
    return [&kernels = context.kernels, in = context.input(op), out = context.output(op)](
               const Launch&, int64_t row, float* scratch) {
      kernels.gelu(scratch, in.row(row), out.type.width);
      kernels.store(out.row(row), out.type.dtype, scratch, out.type.width);
    };
  }

  RowFunction gated(decltype(KernelSet::gated_silu) activate) const {
    return [&kernels = context.kernels, activate, gate = context.input(op, 0),
            up = context.input(op, 1),
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      activate(scratch, gate.row(row), up.row(row), out.type.width);
      kernels.store(out.row(row), out.type.dtype, scratch, out.type.width);
    };
  }

  RowFunction operator()(const op::GatedSilu& /*activation*/) const {
    return gated(context.kernels.gated_silu);
  }

  RowFunction operator()(const op::GatedGelu& /*activation*/) const {
    return gated(context.kernels.gated_gelu);
  }

  RowFunction operator()(const op::SigmoidGate& /*gate*/) const {
    return [&kernels = context.kernels, gate = context.input(op, 0), in = context.input(op, 1),
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      const int64_t width = out.type.width;
      if (in.type.dtype == Dtype::kF32) {
        std::copy_n(in.row(row), width, scratch);
      } else {
        std::transform(in.row<BFloat16>(row), in.row<BFloat16>(row) + width, scratch,
                       [](BFloat16 x) { return static_cast<float>(x); });
      }
      if (gate.type.width == width) {
        kernels.sigmoid_gate(scratch, gate.row(row), scratch, width);
      } else {
        float factor = 0;
        kernels.sigmoid(&factor, gate.row(row), 1);
        kernels.scale(scratch, factor, width);
      }
      kernels.store(out.row(row), out.type.dtype, scratch, width);
    };
  }

  RowFunction operator()(const op::GatedHeadNorm& gated) const {
    return [&kernels = context.kernels, norm = context.resolve(gated.norm),
            head_dim = gated.norm.scale.shape[0], gate = context.input(op, 0),
            in = context.input(op, 1),
            out = context.output(op)](const Launch&, int64_t row, float* scratch) {
      for (int64_t first = 0; first < out.type.width; first += head_dim)
        kernels.rms_norm(scratch + first, in.row(row) + first, norm, head_dim);
      kernels.gated_silu(scratch, gate.row(row), scratch, out.type.width);
      kernels.store(out.row(row), out.type.dtype, scratch, out.type.width);
    };
  }

  RowFunction operator()(const op::SoftCap& soft) const {
    return [&kernels = context.kernels, soft, in = context.input(op), out = context.output(op)](
               const Launch&, int64_t row, float*) {
      kernels.soft_cap(out.row(row), in.row(row), 1, soft.cap, out.type.width);
    };
  }

  RowFunction operator()(const op::Columns& columns) const {
    return [columns, in = context.input(op), out = context.output(op)](const Launch&, int64_t row,
                                                                       float*) {
      float* to = out.row(row);
      for (int64_t run = 0; run < in.type.width; run += columns.period)
        to = std::copy_n(in.row(row) + run + columns.first, columns.count, to);
    };
  }

  RowFunction operator()(const op::RotaryAngles& angles) const {
    return [frequencies = angles.frequencies, scale = angles.scale, out = context.output(op)](
               const Launch& launch, int64_t row, float*) {
      const auto position = static_cast<float>(launch.index.position(row));
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const auto [cosine, sine] = cosine_sine(position * frequencies[i]);
        out.row(row)[i] = static_cast<float>(cosine) * scale;
        out.row(row)[frequencies.size() + i] = static_cast<float>(sine) * scale;
      }
    };
  }

  RowFunction operator()(const op::StoreRows& store) const {
    auto* destination = context.memory.address(store.destination);
    return [destination, in = context.input(op)](const Launch&, int64_t row, float*) {
      const size_t bytes = in.type.width * size_of(in.type.dtype);
      std::copy_n(in.at(row, 0), bytes, destination + row * bytes);
    };
  }

  RowFunction operator()(const op::GatherRows& gather) const {
    const std::byte* source = context.memory.address(gather.source);
    return [source, out = context.output(op)](const Launch& launch, int64_t row, float*) {
      const Batch& batch = launch.batch;
      const int64_t source_row =
          batch.samples.empty() ? batch.source_rows[row] : batch.samples[row].source_row;
      const size_t bytes = out.type.width * size_of(out.type.dtype);
      std::copy_n(source + source_row * bytes, bytes, out.at(row, 0));
    };
  }

  RowFunction operator()(const op::ReplaceRows& replace) const {
    const float* source = context.memory.address<float>(replace.source);
    return [source, in = context.input(op), out = context.output(op)](const Launch& launch,
                                                                      int64_t row, float*) {
      const auto& stored = launch.batch.source_rows;
      const bool is_kept = stored.empty() || stored[row] == kNoRow;
      const float* from = is_kept ? in.row(row) : source + stored[row] * out.type.width;
      std::copy_n(from, out.type.width, out.row(row));
    };
  }

  RowFunction operator()(const op::KeepTokens& keep) const {
    auto* slots = context.memory.address<TokenSlot>(keep.slots);
    return [slots, tokens = context.input(op)](const Launch& launch, int64_t row, float*) {
      launch.batch.samples[row].keep(static_cast<TokenId>(*tokens.row(row)), slots);
    };
  }
};

RowFunction compile_row(const StageContext& context, const Op& op) {
  const auto compile = [&]<typename Kind>(const Kind& kind) -> RowFunction {
    if constexpr (std::invocable<RowCompiler, Kind>) {
      return RowCompiler{context, op}(kind);
    } else {
      fail("internal error: {} doesn't work row by row", Kind::kName);
    }
  };
  return std::visit(compile, op.operation);
}

// Takes each row through all the ops while it is in the L1 cache.
class RowwiseStage : public Stage {
 public:
  RowwiseStage(const StageContext& context, OpGroup ops)
      : first_(ops[0].output ? context.output(ops[0]) : context.input(ops[0])) {
    for (const Op& op : ops) {
      functions_.push_back(compile_row(context, op));
      if (op.output) width_ = std::max<size_t>(width_, context.output(op).type.width);
      if (op.is<op::Route>())
        width_ = std::max(width_, ExpertRouter::scratch_floats(context.input(op).type.width));
    }
  }

  size_t scratch_floats() const override { return width_; }
  std::string_view name() const override { return "rowwise"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    member.for_each(launch.rows_of(first_).size(), [&](int64_t row) {
      for (const RowFunction& function : functions_) function(launch, row, scratch);
    });
  }

 private:
  Matrix first_;  // All of the stage's values have its rows.
  std::vector<RowFunction> functions_;
  size_t width_ = 0;
};

}  // namespace

bool is_rowwise(const Op& op) {
  return std::visit([]<typename Kind>(const Kind&) { return std::invocable<RowCompiler, Kind>; },
                    op.operation);
}

StagePtr make_rowwise(const StageContext& context, OpGroup ops) {
  return std::make_unique<RowwiseStage>(context, ops);
}

}  // namespace lockstep::cpu

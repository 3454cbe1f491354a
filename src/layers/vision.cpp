#include "layers/vision.h"

#include <cmath>

namespace lockstep::layers {
namespace {

op::FullAttention attention_over(int64_t head_dim) {
  return {static_cast<int>(head_dim), static_cast<float>(1 / std::sqrt(head_dim))};
}

}  // namespace

LayerNorm::LayerNorm(Context& context, const std::string& name, int64_t width, float epsilon)
    : op_{context.vector(name + ".weight", width, {0, width}),
          context.vector(name + ".bias", width, {0, width}), epsilon} {}

PatchEmbedding::PatchEmbedding(Context& context, const std::string& name, const Config& c)
    : outputs_(context.split(c.hidden)),
      projection_{context.rows(name + ".patch_embedding.weight",
                               {c.hidden, c.channels, c.patch_size, c.patch_size}, outputs_.own),
                  context.vector(name + ".patch_embedding.bias", c.hidden, outputs_.own)},
      places_{context.matrix(name + ".position_embedding.weight", c.patches, c.hidden,
                             {0, c.patches})} {}

Value PatchEmbedding::record(Recorder& r, Value pixels) const {
  const Value patches = r.record(op::AllGather{outputs_.widths},
                                 {r.linear(r.record(op::Cast{}, {pixels}), projection_)});
  return r.record(op::Add{}, {patches, r.record(places_)});
}

FullAttention::FullAttention(Context& context, const std::string& name, int64_t hidden, int heads)
    : op_(attention_over(hidden / heads)),
      outputs_(context.split(heads, 1).scaled(op_.head_dim)),
      query_(context, name + ".q_proj", hidden, outputs_, true),
      key_(context, name + ".k_proj", hidden, outputs_, true),
      value_(context, name + ".v_proj", hidden, outputs_, true),
      output_(context, name + ".out_proj", hidden, context.split(hidden), true) {}

Value FullAttention::record(Recorder& r, Value x) const {
  const Value q = query_.record_share(r, x);
  const Value k = key_.record_share(r, x);
  const Value v = value_.record_share(r, x);
  return output_.record(r, query_.gather(r, r.record(op_, {q, k, v})));
}

GeluMlp::GeluMlp(Context& context, const std::string& name, int64_t hidden, int64_t width)
    : up_(context, name + ".fc1", hidden, context.split(width), true),
      down_(context, name + ".fc2", width, context.split(hidden), true) {}

Value GeluMlp::record(Recorder& r, Value x) const {
  return down_.record(r, up_.gather(r, r.record(op::Gelu{}, {up_.record_share(r, x)})));
}

}  // namespace lockstep::layers

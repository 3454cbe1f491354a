#include "worker/model_share.h"

#include "weights/inspection.h"

namespace lockstep::worker {

ModelShare::ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int tp_rank,
                       const Platform& platform, const Memory& memory)
    : spec_(spec),
      max_tokens_(options.max_num_batched_tokens),
      hidden_(memory.hidden),
      context_(platform, weights::parse_compute_dtype(options.dtype), tp_rank,
               options.tensor_parallel_size, memory.layers),
      model_(spec.build(context_)) {}

Program ModelShare::record_body() const {
  Recorder r = context_.recorder(max_tokens_);
  r.store_rows(model_->record_hidden(r), hidden_);
  return std::move(r).finish();
}

Program ModelShare::record_head(const op::Sample& destination) const {
  return record_head(kHeadRows,
                     [&](Recorder& r, Value logits) { r.sample({logits}, destination); });
}

Program ModelShare::record_head(int max_rows,
                                const std::function<void(Recorder&, Value)>& use) const {
  Recorder r = context_.recorder(max_rows);
  use(r, model_->record_logits(r, r.gather_rows(hidden_, spec_.hidden_size)));
  return std::move(r).finish();
}

}  // namespace lockstep::worker

#include "worker/model_share.h"

#include "base/error.h"

namespace lockstep::worker {

Dtype compute_dtype(const EngineOptions& options) {
  if (options.dtype == "auto" || options.dtype == "bfloat16") return Dtype::kBF16;
  if (options.dtype == "float32") return Dtype::kF32;
  fail<InvalidArgument>("dtype is \"{}\"; use auto, bfloat16 or float32", options.dtype);
}

ModelShare::ModelShare(const models::ModelSpec& spec, const EngineOptions& options, int tp_rank,
                       const Platform& platform, const Memory& memory)
    : context_(platform, compute_dtype(options), tp_rank, options.tensor_parallel_size,
               memory.layers),
      hidden_bytes_(sizeof(float) * spec.hidden_size * options.max_num_batched_tokens) {
  const std::unique_ptr<models::Model> model = spec.build(context_);
  const auto recorder = [&](int max_rows) {
    return Recorder(compute_dtype(options), max_rows, tp_rank, options.tensor_parallel_size);
  };

  Recorder body = recorder(options.max_num_batched_tokens);
  body.store_rows(model->record_hidden(body), memory.hidden);
  body_ = std::move(body).finish();

  Recorder head = recorder(kHeadRows);
  const Value hidden = head.gather_rows(memory.hidden, spec.hidden_size);
  head.sample(model->record_logits(head, hidden), {memory.results, memory.top_logprobs});
  head_ = std::move(head).finish();
}

}  // namespace lockstep::worker

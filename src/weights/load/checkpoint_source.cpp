#include "base/error.h"
#include "weights/files/checkpoint.h"
#include "weights/load/loader.h"
#include "weights/table/fused_experts.h"

namespace lockstep::weights {
namespace {

class CheckpointSource : public WeightSource {
 public:
  CheckpointSource(const Checkpoint& checkpoint, const WeightTable& table)
      : checkpoint_(checkpoint) {
    const auto& tensors = checkpoint_.tensors();
    for (const auto& [stored_name, tensor] : tensors) {
      if (table.ignores(stored_name)) continue;
      std::string name = table.rules().canonical(stored_name);
      if (const auto alias = table.aliases().find(name); alias != table.aliases().end())
        name = alias->second;
      if (name != stored_name && tensors.contains(name) &&
          !checkpoint.equals(tensor, checkpoint, tensors.at(name))) {
        fail<ModelError>(
            "the config ties {} to {}, but in the checkpoint they differ; set "
            "tie_word_embeddings to false",
            stored_name, name);
      }
      if (is_fused(name)) {
        offer_experts(name, tensor);
      } else {
        offer(name, tensor);
      }
    }
  }

  const std::vector<TensorPart>& offers() const override { return offers_; }

  TensorView read_rows(size_t index, int64_t first, int64_t count,
                       Staging& staging) const override {
    const StoredTensor& tensor = stored_[index];
    Shape shape = tensor.shape;
    shape[0] = count;
    const std::span<std::byte> bytes = staging.take(shape.numel() * size_of(tensor.dtype));
    checkpoint_.read(tensor, first * (shape.numel() / count), bytes);
    return TensorView::contiguous(bytes.data(), tensor.dtype, shape);
  }

 private:
  void offer(const std::string& name, const StoredTensor& tensor) {
    offers_.push_back({name, tensor.shape, Box::whole(tensor.shape)});
    stored_.push_back(tensor);
  }

  void offer_experts(const std::string& name, const StoredTensor& fused) {
    const auto element = static_cast<int64_t>(size_of(fused.dtype));
    for (const ExpertMatrix& matrix : matrices_of(name, fused.shape)) {
      const int64_t first = (matrix.expert * fused.shape[1] + matrix.first_row) * fused.shape[2];
      offer(matrix.name, {fused.dtype, matrix.shape, fused.shard, fused.offset + first * element});
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<TensorPart> offers_;
  std::vector<StoredTensor> stored_;
};

}  // namespace

std::unique_ptr<WeightSource> make_checkpoint_source(const Checkpoint& checkpoint,
                                                     const WeightTable& table) {
  return std::make_unique<CheckpointSource>(checkpoint, table);
}

}  // namespace lockstep::weights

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
      if (FusedExperts::is_fused(name)) {
        offer_experts({table.rules(), name, tensor.shape}, tensor);
      } else {
        offer(name, tensor.shape,
              {tensor, 0, tensor.shape[0] > 0 ? tensor.shape.numel() / tensor.shape[0] : 0});
      }
    }
  }

  const std::vector<TensorPart>& offers() const override { return offers_; }

  TensorView read_rows(size_t index, int64_t first, int64_t count,
                       Staging& staging) const override {
    const auto& [tensor, start, row_stride, column_stride] = places_[index];
    Shape shape = offers_[index].shape;
    shape[0] = count;
    const size_t element = size_of(tensor.dtype);
    // From the first row's start to the last one's end, once or for each column.
    const int64_t runs = column_stride == 1 ? 1 : shape[1];
    const int64_t run = (count - 1) * row_stride + shape.numel() / count / runs;
    const std::span<std::byte> bytes = staging.take(runs * run * element);
    for (int64_t i = 0; i < runs; ++i) {
      checkpoint_.read(tensor, start + first * row_stride + i * column_stride,
                       bytes.subspan(i * run * element, run * element));
    }
    TensorView rows = TensorView::contiguous(bytes.data(), tensor.dtype, shape);
    rows.strides[0] = row_stride;
    if (column_stride != 1) rows.strides[1] = run;
    return rows;
  }

 private:
  // Where an offer lies in a stored tensor, counted in elements.
  struct Place {
    StoredTensor tensor;
    int64_t start = 0;
    int64_t row_stride = 0;
    int64_t column_stride = 1;
  };

  void offer(const std::string& name, const Shape& shape, const Place& place) {
    offers_.push_back({name, shape, Box::whole(shape)});
    places_.push_back(place);
  }

  void offer_experts(const FusedExperts& fused, const StoredTensor& stored) {
    const Shape strides = TensorView::contiguous(nullptr, stored.dtype, stored.shape).strides;
    const int64_t output = strides[fused.is_transposed() ? 2 : 1];
    for (const ExpertTensor& one : fused.tensors()) {
      offer(one.name, one.shape,
            {stored, one.expert * strides[0] + one.first_output * output, one.output_step * output,
             fused.is_transposed() ? strides[1] : 1});
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<TensorPart> offers_;
  std::vector<Place> places_;
};

}  // namespace

std::unique_ptr<WeightSource> make_checkpoint_source(const Checkpoint& checkpoint,
                                                     const WeightTable& table) {
  return std::make_unique<CheckpointSource>(checkpoint, table);
}

}  // namespace lockstep::weights

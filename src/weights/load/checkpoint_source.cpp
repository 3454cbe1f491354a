#include <algorithm>

#include "base/error.h"
#include "base/range.h"
#include "tensor/floats.h"
#include "weights/files/checkpoint.h"
#include "weights/files/coded_tensor.h"
#include "weights/load/loader.h"
#include "weights/table/fused_experts.h"

namespace lockstep::weights {
namespace {

// Where a matrix, or any tensor, lies in a stored one, counted in elements.
struct Place {
  StoredTensor tensor;
  Shape shape;
  int64_t start = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

Place whole_place(const StoredTensor& tensor) {
  const Shape& shape = tensor.shape;
  return {tensor, shape, 0, shape[0] > 0 ? shape.numel() / shape[0] : 0};
}

// In a tensor [experts, rows, columns] of codes or scales, whose rows each serve `height` outputs.
Place coded_place(const StoredTensor& tensor, const ExpertTensor& one, int64_t height) {
  const int64_t width = tensor.shape[2];
  return {tensor,
          {ceil_div(one.shape[0], height), width},
          (one.expert * tensor.shape[1] + one.first_output / height) * width,
          one.output_step * width};
}

class CheckpointSource : public WeightSource {
 public:
  CheckpointSource(const Checkpoint& checkpoint, const WeightTable& table)
      : checkpoint_(checkpoint) {
    for (const auto& [stored_name, tensor] : checkpoint.tensors()) {
      if (table.ignores(stored_name) || holds_scales(checkpoint, stored_name)) continue;
      if (is_floating(tensor.dtype)) {
        offer_plain(table, stored_name, tensor);
      } else {
        offer_coded(table.rules(), find_coded_tensor(checkpoint, stored_name));
      }
    }
    check_codings(table);
  }

  const std::vector<TensorPart>& offers() const override { return offers_; }
  Coding coding(size_t offer) const override { return entries_[offer].coding; }

  TensorView read_rows(size_t offer, int64_t first, int64_t count,
                       Staging& staging) const override {
    return read(entries_[offer].values, first, count, staging);
  }

  CodedValues read_codes(size_t offer, int64_t first, int64_t count,
                         Staging& staging) const override {
    const Entry& entry = entries_[offer];
    const int64_t height = block_rows(entry.coding);
    const TensorView scales = widen_scales(
        read(entry.scales, first / height, ceil_div(count, height), staging), staging.scales);
    TensorView codes = read(entry.values, first, count, staging);
    codes.dtype = Dtype::kU8;
    return {entry.coding, codes, scales};
  }

 private:
  struct Entry {
    Place values;
    Coding coding = Coding::kNone;
    Place scales;
  };

  TensorView read(const Place& place, int64_t first, int64_t count, Staging& staging) const {
    auto [tensor, shape, start, row_stride, column_stride] = place;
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

  void offer(const std::string& name, const Shape& shape, const Entry& entry) {
    offers_.push_back({name, shape, Box::whole(shape)});
    entries_.push_back(entry);
  }

  void offer_plain(const WeightTable& table, const std::string& stored_name,
                   const StoredTensor& tensor) {
    const auto& tensors = checkpoint_.tensors();
    std::string name = table.rules().canonical(stored_name);
    if (const auto alias = table.aliases().find(name); alias != table.aliases().end())
      name = alias->second;
    if (name != stored_name && tensors.contains(name) &&
        !checkpoint_.equals(tensor, checkpoint_, tensors.at(name))) {
      fail<ModelError>(
          "the config ties {} to {}, but in the checkpoint they differ; set "
          "tie_word_embeddings to false",
          stored_name, name);
    }
    if (!FusedExperts::is_fused(name)) return offer(name, tensor.shape, {whole_place(tensor)});
    const FusedExperts fused(table.rules(), name, tensor.shape);
    const Shape strides = TensorView::contiguous(nullptr, tensor.dtype, tensor.shape).strides;
    const int64_t output = strides[fused.is_transposed() ? 2 : 1];
    for (const ExpertTensor& one : fused.tensors()) {
      offer(one.name, one.shape,
            {{tensor, one.shape, one.expert * strides[0] + one.first_output * output,
              one.output_step * output, fused.is_transposed() ? strides[1] : 1}});
    }
  }

  void offer_coded(const NameRules& rules, const CodedTensor& coded) {
    const std::string name = rules.canonical(coded.name);
    Shape shape = coded.shape;
    if (shape.ndim() == 2 || !FusedExperts::is_fused(name)) {
      return offer(name, shape,
                   {whole_place(coded.codes), coded.coding, whole_place(coded.scales)});
    }
    // MXFP4 has the outputs first in every layout.
    if (rules.experts == ExpertLayout::kInterleaved) std::swap(shape[1], shape[2]);
    const FusedExperts fused(rules, name, shape);
    const int64_t height = block_rows(coded.coding);
    for (const ExpertTensor& one : fused.tensors()) {
      if (one.first_output % height != 0 || (fused.is_transposed() && height > 1))
        fail<ModelError>("{} has FP8 blocks that its experts' matrices share", coded.name);
      offer(
          one.name, one.shape,
          {coded_place(coded.codes, one, 1), coded.coding, coded_place(coded.scales, one, height)});
    }
  }

  // To quantise what a quantised checkpoint has left alone would not give the published model. One
  // with no codes at all is a trainer's, which is quantised as an update is.
  void check_codings(const WeightTable& table) const {
    const auto is_coded = [](const Entry& entry) { return entry.coding != Coding::kNone; };
    if (std::ranges::none_of(entries_, is_coded)) return;
    for (size_t i = 0; i < offers_.size(); ++i) {
      const auto& [name, shape, box] = offers_[i];
      if (is_coded(entries_[i]) || table.shape_of(name) != shape) continue;
      if (table.coding(name, shape) == Coding::kNone) continue;
      fail<ModelError>(
          "{} is not quantised in the checkpoint, though others are; add its module to "
          "modules_to_not_convert in the quantization_config that the engine starts with",
          name);
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<TensorPart> offers_;
  std::vector<Entry> entries_;
};

}  // namespace

std::unique_ptr<WeightSource> make_checkpoint_source(const Checkpoint& checkpoint,
                                                     const WeightTable& table) {
  return std::make_unique<CheckpointSource>(checkpoint, table);
}

}  // namespace lockstep::weights

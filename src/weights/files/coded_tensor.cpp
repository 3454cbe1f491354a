#include "weights/files/coded_tensor.h"

#include "base/error.h"
#include "base/range.h"
#include "tensor/floats.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kFp8Scales = "_scale_inv";
constexpr std::string_view kMxCodes = "_blocks";
constexpr std::string_view kMxScales = "_scales";

std::string with_ending(std::string_view name, std::string_view from, std::string_view to) {
  return fmt::format("{}{}", name.substr(0, name.size() - from.size()), to);
}

const StoredTensor& find_scales(const Checkpoint& checkpoint, const CodedTensor& coded) {
  const bool is_mx = coded.coding == Coding::kMxfp4;
  const std::string name = with_ending(coded.name, "", is_mx ? kMxScales : kFp8Scales);
  const auto found = checkpoint.tensors().find(name);
  if (found == checkpoint.tensors().end()) {
    fail<ModelError>("{} is in {}, but the checkpoint lacks the scales of its blocks, {}",
                     coded.name, to_string(coded.coding), name);
  }
  const StoredTensor& scales = found->second;
  Shape blocks = coded.shape;
  const int last = blocks.ndim() - 1;
  blocks[last - 1] = ceil_div(blocks[last - 1], block_rows(coded.coding));
  blocks[last] = ceil_div(blocks[last], block_columns(coded.coding));
  if (scales.shape != blocks) {
    fail<ModelError>("{} has the shape {}, but blocks of {} x {} imply {}", name,
                     to_string(scales.shape), block_rows(coded.coding), block_columns(coded.coding),
                     to_string(blocks));
  }
  if (scales.dtype != Dtype::kU8 && (is_mx || !is_floating(scales.dtype)))
    fail<ModelError>("{} is {}, which its scales cannot be", name, to_string(scales.dtype));
  return scales;
}

}  // namespace

std::string fp8_scales_name(std::string_view codes) { return with_ending(codes, "", kFp8Scales); }

std::optional<std::string> fp8_codes_name(std::string_view scales) {
  if (!scales.ends_with(kFp8Scales)) return std::nullopt;
  return with_ending(scales, kFp8Scales, "");
}

bool is_mxfp4_name(std::string_view name) {
  return name.ends_with(kMxCodes) || name.ends_with(kMxScales);
}

bool holds_scales(const Checkpoint& checkpoint, std::string_view name) {
  const auto has = [&](const std::string& codes, Dtype dtype) {
    const auto found = checkpoint.tensors().find(codes);
    return found != checkpoint.tensors().end() && found->second.dtype == dtype;
  };
  if (const auto codes = fp8_codes_name(name)) return has(*codes, Dtype::kF8);
  return name.ends_with(kMxScales) && has(with_ending(name, kMxScales, kMxCodes), Dtype::kU8);
}

CodedTensor find_coded_tensor(const Checkpoint& checkpoint, const std::string& name) {
  const StoredTensor& stored = checkpoint.tensors().at(name);
  CodedTensor coded{name, Coding::kFp8, stored.shape, stored};
  if (stored.dtype != Dtype::kF8) {
    // Its last two axes are a row's blocks, and the bytes of each.
    const int axes = stored.shape.ndim() - 1;
    constexpr int kBlockBytes = block_columns(Coding::kMxfp4) / codes_per_byte(Coding::kMxfp4);
    if (!name.ends_with(kMxCodes) || axes < 2 || stored.shape[axes] != kBlockBytes) {
      fail<ModelError>("{} is {} {}, which is neither a weight nor blocks of MXFP4", name,
                       to_string(stored.dtype), to_string(stored.shape));
    }
    coded = {with_ending(name, kMxCodes, ""), Coding::kMxfp4,
             Shape(std::span(stored.shape.begin(), axes)), stored};
    coded.codes.shape = coded.shape;
    coded.codes.shape[axes - 1] *= kBlockBytes;
    coded.shape[axes - 1] *= block_columns(Coding::kMxfp4);
  }
  const bool is_fused = coded.shape.ndim() == 3 && coded.name.find("experts") != std::string::npos;
  if (coded.shape.ndim() != 2 && !is_fused)
    fail<ModelError>("{} is in {}, but it is no matrix", name, to_string(coded.coding));
  coded.scales = find_scales(checkpoint, coded);
  return coded;
}

TensorView widen_scales(const TensorView& stored, std::vector<float>& room) {
  room.clear();
  const auto widen = [&]<typename Given>(Given) {
    for (int64_t row = 0; row < stored.shape[0]; ++row) {
      const Given* first = static_cast<const Given*>(stored.data) + row * stored.strides[0];
      for (const Given scale : std::span(first, stored.shape[1])) {
        if constexpr (std::is_same_v<Given, uint8_t>) {
          room.push_back(from_ue8m0(scale));
        } else {
          room.push_back(static_cast<float>(scale));
        }
      }
    }
  };
  stored.dtype == Dtype::kU8 ? widen(uint8_t{}) : with_float_type(stored.dtype, widen);
  return TensorView::contiguous(room.data(), Dtype::kF32, stored.shape);
}

}  // namespace lockstep::weights

#include "weights/table/names.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kInnerWrappers[] = {
    "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.", "base_layer."};
constexpr std::string_view kOuterWrappers[] = {"module.", "base_model.model.", "pretrained_model."};
constexpr std::string_view kValueHeads[] = {"v_head.", "value_head."};
constexpr std::pair<std::string_view, std::string_view> kRenamedEndings[] = {
    {"block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"},
    {"block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"},
    {"block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"}};

}  // namespace

std::string canonical_name(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
    name.remove_prefix(part.size());
    if (std::ranges::count(kInnerWrappers, part) == 0) result += part;
    if (std::ranges::count(kOuterWrappers, result) > 0) result.clear();
  }
  for (const auto& [old_ending, ending] : kRenamedEndings) {
    if (result.ends_with(old_ending))
      result.replace(result.size() - old_ending.size(), old_ending.size(), ending);
  }
  return result;
}

bool is_unused(std::string_view name) {
  const std::string canonical = canonical_name(name);
  return canonical.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(kValueHeads, [&](auto head) { return canonical.starts_with(head); });
}

std::optional<LoraMatrix> lora_matrix(std::string_view name) {
  constexpr std::string_view kMark = ".lora_";
  const std::string canonical = canonical_name(name);
  const size_t mark = canonical.find(kMark);
  if (mark == std::string::npos) return std::nullopt;
  // In a state dict, the adapter's own name stands between the letter and "weight".
  const std::string_view rest = std::string_view(canonical).substr(mark + kMark.size());
  if ((rest.starts_with("A.") || rest.starts_with("B.")) && rest.ends_with(".weight"))
    return LoraMatrix{canonical.substr(0, mark), rest.front()};
  fail<InvalidArgument>("{} is not supported; {}", canonical,
                        rest.starts_with("embedding_") ? "embeddings take no adapters"
                                                       : "only lora_A and lora_B weights are");
}

}  // namespace lockstep::weights

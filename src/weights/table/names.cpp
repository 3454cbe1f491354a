#include "weights/table/names.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kInnerWrappers[] = {
    "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.", "base_layer."};
constexpr std::string_view kOuterWrappers[] = {"module.", "base_model.model.", "pretrained_model."};
constexpr std::string_view kValueHeads[] = {"v_head.", "value_head."};

}  // namespace

void NameRules::add(const NameRules& other) {
  std::ranges::copy(other.renames, std::back_inserter(renames));
  std::ranges::copy(other.never_int8, std::back_inserter(never_int8));
  std::ranges::copy(other.always_float32, std::back_inserter(always_float32));
  std::ranges::copy(other.embeddings, std::back_inserter(embeddings));
}

std::string NameRules::canonical(std::string_view name) const {
  std::string result = unwrapped_name(name);
  for (const auto& [from, to] : renames) {
    if (result.ends_with(from)) result.replace(result.size() - from.size(), from.size(), to);
  }
  return result;
}

std::string unwrapped_name(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    const std::string_view part = name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
    name.remove_prefix(part.size());
    if (std::ranges::count(kInnerWrappers, part) == 0) result += part;
    if (std::ranges::count(kOuterWrappers, result) > 0) result.clear();
  }
  return result;
}

bool is_unused(std::string_view name) {
  const std::string unwrapped = unwrapped_name(name);
  return unwrapped.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(kValueHeads, [&](auto head) { return unwrapped.starts_with(head); });
}

std::optional<LoraMatrix> lora_matrix(std::string_view name) {
  constexpr std::string_view kMark = ".lora_";
  const std::string unwrapped = unwrapped_name(name);
  const size_t mark = unwrapped.find(kMark);
  if (mark == std::string::npos) return std::nullopt;
  // In a state dict, the adapter's own name stands between the letter and "weight".
  const std::string_view rest = std::string_view(unwrapped).substr(mark + kMark.size());
  if ((rest.starts_with("A.") || rest.starts_with("B.")) && rest.ends_with(".weight"))
    return LoraMatrix{unwrapped.substr(0, mark), rest.front()};
  fail<InvalidArgument>("{} is not supported; {}", unwrapped,
                        rest.starts_with("embedding_") ? "embeddings take no adapters"
                                                       : "only lora_A and lora_B weights are");
}

}  // namespace lockstep::weights

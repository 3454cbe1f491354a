#include "weights/table/names.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::weights {
namespace {

constexpr std::string_view kInnerWrappers[] = {"_fsdp_wrapped_module.",
                                               "_checkpoint_wrapped_module.", "_orig_mod.",
                                               "base_layer.", "language_model."};
constexpr std::string_view kOuterWrappers[] = {"module.", "base_model.model.", "pretrained_model."};
constexpr std::string_view kUnusedModules[] = {"v_head.",
                                               "value_head.",
                                               "mtp.",
                                               "vision_tower.",
                                               "model.vision_tower.",
                                               "multi_modal_projector.",
                                               "model.multi_modal_projector.",
                                               "visual.",
                                               "model.visual."};

void apply(const Rename& rename, std::string& name) {
  const size_t star = rename.from.find('*');
  if (star == std::string_view::npos) {
    if (name.ends_with(rename.from))
      name.replace(name.size() - rename.from.size(), rename.from.size(), rename.to);
    return;
  }
  const std::string_view after = rename.from.substr(star + 1);
  if (name.size() <= after.size() || !name.ends_with(after)) return;
  const size_t end = name.size() - after.size();
  const size_t begin = name.rfind('.', end - 1) + 1;
  if (!std::string_view(name).substr(0, begin).ends_with(rename.from.substr(0, star))) return;
  std::string ending(rename.to);
  ending.replace(ending.find('*'), 1, name, begin, end - begin);
  name.replace(begin - star, std::string::npos, ending);
}

}  // namespace

void NameRules::add(const NameRules& other) {
  std::ranges::copy(other.renames, std::back_inserter(renames));
  std::ranges::copy(other.never_quantized, std::back_inserter(never_quantized));
  std::ranges::copy(other.never_int8, std::back_inserter(never_int8));
  std::ranges::copy(other.always_float32, std::back_inserter(always_float32));
  std::ranges::copy(other.embeddings, std::back_inserter(embeddings));
}

std::string NameRules::canonical(std::string_view name) const {
  std::string result = unwrapped_name(name);
  for (const Rename& rename : renames) apply(rename, result);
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

std::vector<std::string> spellings_of(const std::string& name) {
  constexpr std::string_view kBody = "model.";
  std::vector<std::string> names = {name, "language_model." + name};
  if (name.starts_with(kBody)) names.push_back("model.language_model." + name.substr(kBody.size()));
  return names;
}

bool is_unused(std::string_view name) {
  const std::string unwrapped = unwrapped_name(name);
  return unwrapped.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(kUnusedModules,
                             [&](auto start) { return unwrapped.starts_with(start); });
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

#include "models/model.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "models/families/family.h"
#include "models/overrides.h"
#include "models/quantization.h"
#include "models/unread_keys.h"

namespace lockstep::models {
namespace {

const std::vector<Family>& families() {
  static const std::vector<Family> kFamilies = {
#define FAMILY(function) function(),
#include "models/families/list.inc"
#undef FAMILY
  };
  return kFamilies;
}

// A wrapper such as FSDP2 puts its own name before that of the class.
const Family& family_of_class(const std::string& name) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (name.ends_with(family.architecture)) return family;
    known.push_back(family.architecture);
  }
  fail<InvalidArgument>("the architecture {} is not supported; these are: {}", name,
                        fmt::join(known, ", "));
}

const Family& family_of_type(std::string_view type) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (type == family.model_type || type == family.other_model_type) return family;
    known.push_back(family.model_type);
  }
  fail<InvalidArgument>("the model_type {} is not supported; these are: {}", type,
                        fmt::join(known, ", "));
}

// transformers goes by the type and vLLM by the class, so they must agree. A config that was saved
// without a model has only the type.
const Family& find_family(const Config& config) {
  const std::vector<std::string> classes = config.texts("architectures");
  const std::string type = config.text("model_type", "");
  if (classes.empty() && type.empty())
    fail<InvalidArgument>("it names no architecture and no model_type");
  if (classes.empty()) return family_of_type(type);
  const Family& family = family_of_class(classes[0]);
  if (type.empty()) return family;
  const Family& typed = family_of_type(type);
  if (typed.read != family.read)
    fail<InvalidArgument>("model_type is {}, but the architecture is {}", type, classes[0]);
  return typed;
}

// transformers ties the head by the outer config, whatever the text model's says.
ModelSpec read_text_model(const Family& family, const Config& config) {
  constexpr const char* kTied = "tie_word_embeddings";
  const Config text = config.section("text_config");
  const std::string expected(*family.text_model_type);
  if (const std::string type = text.unrecorded().text("model_type", expected); type != expected)
    fail<InvalidArgument>("the text model {} is not supported; {} is", type, expected);
  if (text.has("final_logit_softcapping"))
    fail<InvalidArgument>(
        "final_logit_softcapping is not supported here, where transformers ignores it");
  return family.read(
      text.with_flag(kTied, config.unrecorded().flag(kTied, family.ties_by_default)));
}

// Blames the file for what `read` finds wrong. Returns false if there is no such file.
bool with_config(const std::filesystem::path& path, const std::string& overrides,
                 const std::function<void(const Json&)>& read) {
  const std::optional<Json> json = read_model_json(path);
  if (!json) return false;
  try {
    read(with_overrides(*json, parse_overrides(overrides)));
  } catch (const InvalidArgument& error) {
    fail<ModelError>("{}{}: {}", path.string(), overrides.empty() ? "" : " with hf_overrides",
                     error.what());
  }
  return true;
}

void add_eos_token_ids(const Config& config, int vocab_size, std::vector<TokenId>& ids) {
  for (const int64_t id : config.integers("eos_token_id")) {
    // An id outside the vocabulary is never drawn, and small test models do have such ids.
    if (id >= 0 && id < vocab_size) ids.push_back(static_cast<TokenId>(id));
  }
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder, const std::string& overrides) {
  ModelSpec spec;
  // SmolVLM's text_config has a stale id, so this counts only for want of another.
  std::vector<TokenId> text_model_eos;
  const bool found = with_config(folder / "config.json", overrides, [&](const Json& json) {
    const Config config(json);
    const Family& family = find_family(config.unrecorded());
    // transformers looks in the text model's config too.
    const bool is_inside =
        !config.has("quantization_config") && (family.text_model_type || config.has("text_config"));
    weights::QuantizationConfig quantization =
        read_quantization(is_inside ? config.section("text_config") : config);
    spec = family.text_model_type ? read_text_model(family, config) : family.read(config);
    spec.architecture = family.architecture;
    spec.quantization = std::move(quantization);
    spec.settings = config.settings();
    spec.settings["model_type"] = family.model_type;
    spec.unknown_keys = check_unread_keys(config, spec.max_positions);
    check_overrides_are_known(parse_overrides(overrides), spec.unknown_keys);
    add_eos_token_ids(config, spec.vocab_size, spec.eos_token_ids);
    if (spec.vision || family.text_model_type)
      add_eos_token_ids(config.section("text_config"), spec.vocab_size, text_model_eos);
  });
  if (!found) fail<ModelError>("{} has no config.json", folder.string());
  with_config(folder / "generation_config.json", /*overrides=*/"", [&](const Json& json) {
    add_eos_token_ids(Config(json), spec.vocab_size, spec.eos_token_ids);
  });
  if (spec.eos_token_ids.empty()) spec.eos_token_ids = text_model_eos;
  return spec;
}

weights::NameRules name_rules(weights::ExpertLayout experts) {
  weights::NameRules all{.experts = experts};
  for (const Family& family : families()) all.add(family.names);
  return all;
}

}  // namespace lockstep::models

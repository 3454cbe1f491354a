#include "cli/batch/model_sampling.h"

#include "fields/enum_names.h"
#include "fields/request_fields.h"

namespace lockstep::cli {

RowDefaults with_model_sampling(RowDefaults defaults, const Engine& engine) {
  defaults.with_model_params = [&engine, base = defaults.params, flags = to_json(defaults.params),
                                given = defaults.given_params](bool is_chat) {
    SamplingParams params = engine.default_params(is_chat, base);
    for (const std::string& name : given) set_sampling_field(params, name, flags[name]);
    return params;
  };
  defaults.params_for(defaults.chat).validate();
  return defaults;
}

Json describe_model_sampling(const RowDefaults& defaults, bool is_chat) try {
  const Json flags = to_json(defaults.params);
  Json::Object settings = to_json(defaults.params_for(is_chat)).as_object();
  std::erase_if(settings, [&](const auto& field) { return field.second == flags[field.first]; });
  return settings.empty() ? Json() : Json(std::move(settings));
} catch (const InvalidArgument&) {
  return nullptr;  // Each such row gets this error.
}

GenerationConfig recorded_generation_config(const Json& manifest) {
  for (const auto& [name, scope] : kNames<GenerationConfig>) {
    if (manifest["generation_config"] == Json(name)) return scope;
  }
  return GenerationConfig::kNeutral;  // That of a job which is older than the option.
}

}  // namespace lockstep::cli

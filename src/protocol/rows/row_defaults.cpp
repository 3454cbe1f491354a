#include "protocol/rows/row_defaults.h"

#include "fields/request_fields.h"

namespace lockstep::protocol {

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

}  // namespace lockstep::protocol

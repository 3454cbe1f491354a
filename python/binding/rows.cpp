// The rows of a data set, read and answered by the code that runs `lockstep generate`.

#include "binding/engine.h"
#include "binding/values.h"
#include "fields/request_fields.h"
#include "protocol/rows/result_format.h"

namespace lockstep::python {
namespace {

/// Python's RowRules. It must not outlive its engine.
class RowRules {
 public:
  /// `sampling` is SamplingParams, or else a dict of the fields that override the model's own.
  RowRules(const OwnedEngine& engine, nb::handle sampling, bool chat, std::string lora,
           std::string prompt_key, bool add_generation_prompt)
      : defaults_{.chat = chat,
                  .lora = std::move(lora),
                  .prompt_key = std::move(prompt_key),
                  .add_generation_prompt = add_generation_prompt},
        catalog_(without_gil([&] { return protocol::catalog_of(*engine); })) {
    if (nb::try_cast(sampling, defaults_.params)) return;
    const Json given = json_of(sampling);
    for (const auto& member : given.as_object()) set_default(member.first, member.second);
    defaults_ = with_model_sampling(std::move(defaults_), *engine);
  }

  /// `row` is JSON, as a table's row becomes.
  Request request(std::string row, uint64_t seed_index) const {
    protocol::ParsedRow parsed = parse(std::move(row), defaults_);
    if (parsed.error) throw InvalidArgument(*parsed.error);
    parsed.request.seed_index = seed_index;
    return std::move(parsed.request);
  }

  /// The columns that are copied to the results, and those among them that may be misspelt
  /// settings.
  std::pair<std::vector<std::string>, std::vector<std::string>> data_columns(
      const std::vector<std::string>& columns, bool keep_prompt) const {
    protocol::RowDefaults defaults = defaults_;
    defaults.keep_prompt = keep_prompt;
    Json::Object row;
    for (const std::string& column : columns) row.emplace_back(column, Json::Object());
    protocol::ParsedRow parsed = parse(Json(std::move(row)).dump(), defaults);
    std::vector<std::string> data;
    for (const auto& [key, value] : parsed.labels.extra) data.push_back(key);
    return {std::move(data), std::move(parsed.unknown_keys)};
  }

 private:
  void set_default(const std::string& name, const Json& value) {
    if (!under_key(name, [&] { return set_sampling_field(defaults_.params, name, value); }))
      fail<InvalidArgument>("{} is no sampling field that a row may have", name);
    if (!value.is_null()) defaults_.given_params.insert(name);
  }

  protocol::ParsedRow parse(std::string row, const protocol::RowDefaults& defaults) const {
    const protocol::InputRow input{.text = std::move(row),
                                   .format = protocol::InputFormat::kParquet};
    return parse_row(input, defaults, catalog_);
  }

  protocol::RowDefaults defaults_;
  protocol::Catalog catalog_;
};

}  // namespace

void bind_rows(nb::module_& module) {
  nb::class_<RowRules>(module, "RowRules")
      .def(nb::init<const OwnedEngine&, nb::handle, bool, std::string, std::string, bool>(),
           "engine"_a, "sampling"_a, nb::kw_only(), "chat"_a, "lora"_a, "prompt_key"_a,
           "add_generation_prompt"_a, nb::keep_alive<1, 2>())
      .def("request", &RowRules::request, "row"_a, "seed_index"_a)
      .def("data_columns", &RowRules::data_columns, "columns"_a, "keep_prompt"_a);
  module.def(
      "format_result_row",
      [](const Request& request, const RequestOutput& output) {
        return bytes_of(protocol::format_result_row({}, request.params, output));
      },
      "request"_a, "output"_a);
}

}  // namespace lockstep::python

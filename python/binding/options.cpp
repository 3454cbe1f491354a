// EngineOptions, with an attribute for each row of its table.

#include "binding/values.h"
#include "fields/engine_options.h"
#include "fields/enum_names.h"
#include "fields/request_fields.h"
#include "fields/vllm_options.h"

namespace lockstep::python {
namespace {

/// Python gives an enum by its name.
template <typename T>
void bind_option(nb::class_<EngineOptions>& options, std::string_view name,
                 T EngineOptions::* member) {
  const std::string attribute(name);
  if constexpr (std::is_enum_v<T>) {
    options.def_prop_rw(
        attribute.c_str(), [member](const EngineOptions& self) { return name_of(self.*member); },
        [name, member](EngineOptions& self, std::string_view text) {
          self.*member = parse_named<T>(name, text);
        });
  } else {
    options.def_rw(attribute.c_str(), member);
  }
}

/// Whether it is one of vLLM's options that the engine can do without. Throws for a value that it
/// cannot do without.
bool takes_vllm_option(std::string_view name, nb::handle value) {
  const auto known = fields::vllm_options();
  const auto option = std::ranges::find(known, name, &fields::VllmOption::name);
  if (option == known.end()) return false;
  if (!option->harmless.empty()) option->check(under_key(name, [&] { return json_of(value); }));
  return true;
}

}  // namespace

void bind_options(nb::module_& module) {
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def(nb::init<std::string, int, int, int, std::string, std::string>(), "host"_a, "port"_a,
           "process"_a, "processes"_a, "prefix"_a = "", "secret"_a = "");

  using O = EngineOptions;
  nb::class_<O> bound(module, "EngineOptions");
  bound.def(nb::init<>()).def_rw("rendezvous", &O::rendezvous).def("world_size", &O::world_size);
  std::map<std::string_view, std::string_view> aliases;
  const O defaults;
  fields::for_each_row(fields::kEngineOptions, defaults,
                       [&](const auto& row, const auto& /*value*/) {
                         bind_option(bound, row.name, row.member);
                         if (row.alias.size() > 1) aliases[row.alias] = row.name;
                       });
  module.def("option_aliases", [aliases] { return aliases; });
  module.def("vllm_sections", &fields::vllm_sections);
  module.def("takes_vllm_option", takes_vllm_option, "name"_a, "value"_a);
}

}  // namespace lockstep::python

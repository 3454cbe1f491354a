#pragma once

#include "models/common/decoder.h"
#include "weights/table/names.h"

namespace lockstep::models {

/// The models that transformers runs with one class. To add a family, write a file in this folder
/// with a function that returns this, and name that function in list.inc.
struct Family {
  std::string_view architecture;  ///< As in config.json's "architectures".
  std::string_view model_type;
  /// Reads config.json, and throws InvalidArgument for what it cannot honour.
  ModelSpec (*read)(const Config&) = nullptr;
  /// They apply to the tensors of every model, so make them specific enough to match only these.
  weights::NameRules names;
  /// That of other models, whose configs name this architecture.
  std::optional<std::string_view> other_model_type;
};

#define FAMILY(function) Family function();
#include "models/families/list.inc"
#undef FAMILY

}  // namespace lockstep::models

#pragma once

#include "base/error.h"
#include "models/common/decoder_config.h"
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
  /// Set for a model with more parts, of which only the text model runs: the model_type of its
  /// `text_config`, which is what `read` then gets.
  std::optional<std::string_view> text_model_type;
  bool ties_by_default = false;  ///< Of such a model, whose own tie_word_embeddings counts.

  /// The larger model that has this family as its text model.
  Family inside(std::string_view outer_architecture, std::string_view outer_type,
                bool tied = false) const {
    return {outer_architecture, outer_type, read, {}, std::nullopt, model_type, tied};
  }
};

#define FAMILY(function) Family function();
#include "models/families/list.inc"
#undef FAMILY

}  // namespace lockstep::models

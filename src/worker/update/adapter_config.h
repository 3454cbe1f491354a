#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json/json.h"
#include "text/unicode/regex.h"

namespace lockstep::worker {

/// What PEFT's LoraConfig says of each module, by PEFT's rules for matching. A module is named as
/// in the base model, such as "model.layers.0.self_attn.q_proj".
class AdapterConfig {
 public:
  /// Throws InvalidArgument, naming a field that is wrong or asks for more than plain LoRA.
  explicit AdapterConfig(std::string_view json);

  /// Nothing, if the config leaves that to the tensors.
  std::optional<bool> targets(const std::string& module) const;
  int64_t rank(const std::string& module) const;
  float scale(const std::string& module) const;

 private:
  /// A regular expression, or a list of names and their endings.
  class Selection {
   public:
    explicit Selection(const Json& value);

    bool has(const std::string& module) const;
    /// Such a choice is not narrowed by layers_to_transform.
    bool is_exact_for(const std::string& module) const;

   private:
    std::optional<text::Regex> pattern_;
    std::vector<std::string> names_;
  };

  /// The first pattern that matches a module decides its value.
  struct Overrides {
    double of(const std::string& module) const;

    double fallback = 0;
    std::vector<std::pair<text::Regex, double>> patterns;
  };

  void read(const Json& json);
  bool is_in_chosen_layer(const std::string& module) const;

  Overrides ranks_;
  Overrides alphas_;
  bool is_rank_stabilised_ = false;
  std::optional<Selection> targets_;
  std::optional<Selection> excluded_;
  std::vector<int64_t> layers_;
  std::vector<text::Regex> layer_numbers_;  // Each matches just the number of a module's layer.
};

}  // namespace lockstep::worker

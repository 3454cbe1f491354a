#pragma once

#include <string>

#include "base/json/json.h"
#include "grammar/lark_writer.h"

namespace lockstep::grammar {

/// Expressions for the arguments of calls in one format, which fit their tools' schemas.
class CallArguments {
 public:
  /// Both must outlive this.
  CallArguments(const text::CallPattern& pattern, LarkWriter& writer);

  /// In the format's own way, or as a JSON object if the schema says more than that can hold the
  /// model to. Throws InvalidArgument.
  std::string of(const Json& function);

 private:
  struct Parameter {
    std::string key;
    std::string value;  ///< An expression, with all that follows the value.
    bool is_required = false;
  };

  std::optional<std::vector<Parameter>> parameters_of(const Json& schema) const;
  std::optional<std::string> value_of(Json schema, const Json& definitions) const;
  std::string joined(const std::vector<Parameter>& parameters);

  const text::CallPattern& pattern_;
  LarkWriter& writer_;
  std::string bare_string_;
};

}  // namespace lockstep::grammar

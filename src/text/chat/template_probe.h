#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"

namespace lockstep::text {

/// Finds out what a template leaves out of a conversation. It makes a twin of the same structure,
/// with a marker in place of each text, tool call, tool and document, and looks for the markers in
/// the twin's prompt. The real texts would not do: templates trim, quote and cut them.
class TemplateProbe {
 public:
  explicit TemplateProbe(Conversation conversation);

  const Conversation& twin() const { return twin_; }
  /// The names of what the twin's prompt lacks, such as "tools[0]". Nothing if the template has
  /// printed a list of parts as it stands, which shows that it was written for strings.
  std::optional<std::vector<std::string>> left_out_of(std::string_view prompt) const;

 private:
  std::string new_marker(std::string name);
  void mark_list(const char* variable);
  Json marked_item(Json item, const std::string& name);
  void mark_content(Json& message, const std::string& place);
  void mark_tool_calls(Json& message, const std::string& place);

  Conversation twin_;
  std::vector<std::string> names_;  // By the number of their marker.
};

}  // namespace lockstep::text

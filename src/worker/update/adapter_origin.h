#pragma once

#include <optional>
#include <set>
#include <string>

#include "base/os/file_stamp.h"
#include "text/chat/chat_template.h"

namespace lockstep::worker {

/// What an adapter's folder says besides its matrices. Only the process that read it has one.
struct AdapterOrigin {
  /// These two come from a tokenizer that a trainer has saved there, if they are not the model's.
  std::optional<text::ChatTemplate> chat_template;
  std::optional<TokenId> eos_token;

  std::set<std::string> files;  ///< See AdapterInfo::files.
  FileStamps stamps;
};

}  // namespace lockstep::worker

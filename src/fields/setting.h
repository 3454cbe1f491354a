#pragma once

#include <algorithm>
#include <cstdint>

#include "fields/table.h"

/// What the tables of engine options and of sampling fields say about each setting.
namespace lockstep::fields {

/// The commands that have a setting as a flag. Python has all settings as keywords.
enum class FlagOf : uint8_t {
  kAllCommands,       ///< All that take this kind of setting.
  kGenerateAndServe,  ///< The options for chats.
  kGenerate,          ///< Those for images. The server takes only images that are in the request.
  kNoCommand,
};

struct Setting {
  std::string_view help;         ///< One short sentence, for --help and docs/reference/options.md.
  std::string_view details;      ///< Further sentences in Markdown, for that page alone.
  std::string_view if_unset;     ///< What an empty default stands for.
  std::string_view alias;        ///< A second name. Python has it too, unless it is one letter.
  std::string_view placeholder;  ///< What --help calls the value, if its type says too little.
  Bounds range;
  FlagOf flag_of = FlagOf::kAllCommands;
  bool splits_at_commas = false;  ///< The flag takes several items of a list at once.
  /// For engine options. Launched ranks each have their own, and refuse to start if these differ.
  bool ranks_must_agree = true;
  /// For engine options. A batch job records these, and `--resume` refuses another value.
  bool changes_outputs = false;
};

template <typename Member>
constexpr Row<Setting, Member> setting(std::string_view name, Member member, Setting facts) {
  return {facts, name, member};
}

/// "--max-num-seqs" for max_num_seqs, and "-m" for m.
inline std::string flag_name(std::string_view name) {
  std::string flag = (name.size() == 1 ? "-" : "--") + std::string(name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

}  // namespace lockstep::fields

#pragma once

#include <functional>
#include <string>

#include "cli/common/flag_values.h"
#include "fields/setting.h"

namespace CLI {
class App;
class Option;
}  // namespace CLI

/// How a command declares its flags. It keeps CLI11, which is slow to compile, in one source file.
namespace lockstep::cli {

class Flag {
 public:
  explicit Flag(CLI::Option* option) : option_(option) {}

  /// What --help calls the value.
  Flag& shown_as(const std::string& placeholder);
  /// These two name a flag that was added earlier.
  Flag& needs(const std::string& other);
  Flag& excludes(const std::string& other);
  Flag& splits_at_commas();
  Flag& takes_only(const std::vector<std::string>& choices);
  /// It takes all the words up to the next flag.
  Flag& takes_many();

 private:
  CLI::Option* option_;
};

/// A handle to the program or one of its commands. The variables that flags set must live as long
/// as its action.
class Command {
 public:
  /// Returns an exit status, or throws.
  using Action = std::function<int()>;

  /// Runs the action of the command that the arguments name, or prints help. Throws InvalidArgument
  /// for bad usage.
  static int run(int argc, const char* const* argv,
                 const std::function<void(Command program)>& add_commands);

  Command add_command(const std::string& name, const std::string& help);
  /// One that only holds others.
  Command add_group(const std::string& name, const std::string& help);
  void set_action(Action action);
  /// The same command, whose further flags stand under this heading of its help.
  Command under(const char* heading) const { return {app_, chosen_, heading}; }

  /// The flag takes one value each time that it is given. The last counts, unless `value` is a
  /// list. For a bool it takes none, and has a twin that starts with --no-.
  template <typename T>
  Flag add(const std::string& names, T& value, std::string help) {
    if (const std::string text = default_text(value); !text.empty()) help += " (" + text + ")";
    if constexpr (std::is_same_v<T, bool>) {
      return add_switch(names + ",!--no-" + names.substr(2), value, help);
    } else {
      Flag flag = add_parser(names, help, [&value](const auto& text) { parse_into(text, value); });
      if (std::is_same_v<T, std::map<std::string, std::string>>) flag.takes_many();
      return flag.shown_as(placeholder_of(value));
    }
  }

  /// The flag of a table's row.
  template <typename Row, typename T>
  void add(const Row& row, T& value) {
    std::string names = fields::flag_name(row.name);
    if (row.name.size() == 1) names += ",-" + names;  // Both -n and --n.
    if (!row.alias.empty()) names = fields::flag_name(row.alias) + "," + names;
    std::string help(row.help.substr(0, row.help.size() - 1));  // Without the full stop.
    if (!row.if_unset.empty()) help += fmt::format(" ({})", row.if_unset);
    Flag flag = add(names, value, help);
    if (!row.placeholder.empty()) flag.shown_as(std::string(row.placeholder));
    if (row.splits_at_commas) flag.splits_at_commas();
  }

  /// It takes no value, and has no twin.
  Flag add_switch(const std::string& name, bool& value, const std::string& help);

  /// --help does not list these two. The switch has a twin.
  Flag add_hidden(const std::string& name, std::function<void(const std::string&)> parse) {
    return under("").add_parser(name, "", std::move(parse));
  }
  void add_hidden_switch(const std::string& name, std::function<void(bool is_on)> take);

  /// These two are for actions.
  bool was_given(const std::string& flag) const;
  bool was_any_given_under(std::string_view heading) const;

 private:
  Command(CLI::App* app, Action* chosen, const char* heading = "Options")
      : app_(app), chosen_(chosen), heading_(heading) {}

  Flag add_parser(const std::string& names, const std::string& help,
                  std::function<void(const std::string&)> parse);

  CLI::App* app_;
  Action* chosen_;
  const char* heading_;
};

}  // namespace lockstep::cli

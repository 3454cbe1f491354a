// The only file that includes CLI11.

#include "cli/common/command.h"

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include <algorithm>

#include "cli/common/exit_status.h"
#include "cli/common/stream.h"
#include "lockstep/info.h"

namespace lockstep::cli {
namespace {

class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() { column_width(36); }

  std::string make_option_usage(const CLI::Option* positional) const override {
    return fmt::format("[{}{}]", positional->get_name(),
                       positional->get_expected() > 1 ? "..." : "");
  }

  std::string make_option_name(const CLI::Option* option, bool is_positional) const override {
    if (option->get_fnames().empty()) return Formatter::make_option_name(option, is_positional);
    return "--[no-]" + option->get_lnames().front();
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    return " " + option->get_option_text();
  }
};

// vLLM's spellings: --max_model_len for --max-model-len, and -tp for --tp.
std::string respelled(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name.starts_with("--") || name.size() <= 2 ? name : "-" + name;
}

// The arguments after the program's name. Only a word in the place of a flag is changed, and only
// into a flag that its command has.
std::vector<std::string> in_our_spelling(CLI::App& program, int argc, const char* const* argv) {
  std::vector<std::string> words(argv + 1, argv + argc);
  CLI::App* command = &program;
  for (size_t i = 0; i < words.size() && words[i] != "--"; ++i) {
    std::string& word = words[i];
    const auto named =
        command->get_subcommands([&](CLI::App* one) { return one->check_name(word); });
    if (!named.empty()) command = named.front();
    if (!word.starts_with('-')) continue;
    const size_t equals = word.find('=');
    const std::string name = respelled(word.substr(0, equals));
    const CLI::Option* flag = command->get_option_no_throw(name);
    if (flag == nullptr) continue;
    word.replace(0, equals, name);
    if (equals == std::string::npos && flag->get_items_expected_min() > 0) ++i;  // Its value.
  }
  return words;
}

}  // namespace

Flag& Flag::shown_as(const std::string& placeholder) {
  option_->option_text(placeholder);
  return *this;
}

Flag& Flag::needs(const std::string& other) {
  option_->needs(other);
  return *this;
}

Flag& Flag::excludes(const std::string& other) {
  option_->excludes(other);
  return *this;
}

Flag& Flag::splits_at_commas() {
  option_->delimiter(',');
  return *this;
}

Flag& Flag::takes_only(const std::vector<std::string>& choices) {
  option_->check(CLI::IsMember(choices));
  return shown_as(fmt::to_string(fmt::join(choices, ",")));
}

Flag& Flag::takes_many() {
  // CLI11's own way to ask for any number of values would split "[a,b]".
  constexpr int kAnyNumber = 1 << 24;
  if (option_->get_positional()) {
    option_->expected(kAnyNumber);
  } else {
    option_->expected(1, kAnyNumber)->allow_extra_args();
  }
  return *this;
}

int Command::run(int argc, const char* const* argv,
                 const std::function<void(Command program)>& add_commands) {
  CLI::App app("LLM inference that gives the same bits on every layout", "lockstep");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", [] { return "lockstep " + system_info().version; });
  app.require_subcommand(0, 1);
  Action chosen;
  add_commands({&app, &chosen});
  try {
    std::vector<std::string> words = in_our_spelling(app, argc, argv);
    std::ranges::reverse(words);  // As CLI11 takes them.
    app.parse(words);
  } catch (const CLI::CallForVersion& version) {
    write_report("-", version.what() + std::string("\n"));
    return kExitDone;
  } catch (const CLI::CallForHelp&) {
    write_report("-", app.help());
    return kExitDone;
  } catch (const CLI::ParseError& error) {
    fail<InvalidArgument>("{} (see --help)", error.what());
  }
  if (!chosen) fail<InvalidArgument>("give a command\n\n{}", app.help());
  return chosen();
}

Command Command::add_command(const std::string& name, const std::string& help) {
  return {app_->add_subcommand(name, help), chosen_};
}

Command Command::add_group(const std::string& name, const std::string& help) {
  return {app_->add_subcommand(name, help)->require_subcommand(1), chosen_};
}

void Command::set_action(Action action) {
  app_->callback([chosen = chosen_, action = std::move(action)] { *chosen = action; });
}

Flag Command::add_switch(const std::string& name, bool& value, const std::string& help) {
  return Flag(app_->add_flag(name, value, help)->group(heading_));
}

void Command::add_hidden_switch(const std::string& name, std::function<void(bool)> take) {
  const auto on_count = [take = std::move(take)](int64_t count) { take(count > 0); };
  app_->add_flag_function(name + ",!--no-" + name.substr(2), on_count)->take_last()->group("");
}

Flag Command::add_parser(const std::string& names, const std::string& help,
                         std::function<void(const std::string&)> parse) {
  const auto parse_all = [name = names.substr(names.rfind(',') + 1),
                          parse = std::move(parse)](const CLI::results_t& texts) {
    try {
      std::ranges::for_each(texts, parse);
    } catch (const InvalidArgument& error) {
      fail<InvalidArgument>("{}: {}", name, error.what());
    }
    return true;
  };
  return Flag(app_->add_option(names, parse_all, help)->take_all()->group(heading_));
}

bool Command::was_given(const std::string& flag) const { return app_->count(flag) > 0; }

bool Command::was_any_given_under(std::string_view heading) const {
  return std::ranges::any_of(app_->parse_order(), [heading](const CLI::Option* given) {
    return given->get_group() == heading;
  });
}

}  // namespace lockstep::cli

#include "grammar/gbnf.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

bool is_alphanumeric(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0; }
bool is_in_name(char c) { return is_alphanumeric(c) || c == '-' || c == '_'; }

// The two notations agree on all but names, literals and classes.
struct Word {
  enum Kind { kName, kDefines, kLark } kind = kLark;
  std::string text;
  int line = 0;
};

class GbnfReader {
 public:
  explicit GbnfReader(std::string_view text) : rest_(text) {}

  bool begins_rule() {
    if (!has_more() || take_name().empty()) return false;
    return has_more() && rest_.starts_with("::=");
  }

  std::vector<Word> words() {
    std::vector<Word> words;
    while (has_more()) words.push_back(next());
    return words;
  }

 private:
  // Skips spaces and comments.
  bool has_more() {
    for (bool in_comment = false; !rest_.empty(); take()) {
      in_comment = rest_.front() == '#' || (in_comment && rest_.front() != '\n');
      if (!in_comment && std::isspace(static_cast<unsigned char>(rest_.front())) == 0) return true;
    }
    return false;
  }

  char take() {
    if (rest_.empty()) fail<InvalidArgument>("it ends within a literal, a class or a count");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    line_ += c == '\n' ? 1 : 0;
    return c;
  }

  bool skip(std::string_view expected) {
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(expected.size());
    return true;
  }

  std::string take_name() {
    std::string name;
    while (!rest_.empty() && is_in_name(rest_.front())) name += take();
    return name;
  }

  Word next() {
    if (skip("::=")) return {Word::kDefines, "", line_};
    if (is_in_name(rest_.front())) return {Word::kName, take_name(), line_};
    if (skip("\"")) return {.text = literal()};
    if (skip("[")) return {.text = character_class()};
    if (skip("{")) return {.text = count()};
    if (skip(".")) return {.text = "/(?s:.)/"};
    if (std::string_view("()|*+?").find(rest_.front()) != std::string_view::npos)
      return {.text = std::string(1, take())};
    fail<InvalidArgument>("line {}: expected a name, a literal, a class or an operator", line_);
  }

  // As a regular expression has it. Escapes such as \n and \u00e9 are the same there.
  std::string character() {
    const bool is_escaped = skip("\\");
    const char c = take();
    if (is_alphanumeric(c) || (c & 0x80) != 0) return (is_escaped ? "\\" : "") + std::string(1, c);
    return fmt::format("\\x{:02x}", static_cast<int>(c));
  }

  std::string literal() {
    std::string pattern;
    while (!skip("\"")) pattern += character();
    return pattern.empty() ? "\"\"" : "/" + pattern + "/";
  }

  std::string character_class() {
    const std::string opening = skip("^") ? "/[^" : "/[";
    std::string members;
    while (!skip("]")) {
      members += character();
      if (!rest_.starts_with("-]") && skip("-")) members += "-" + character();
    }
    return opening + members + "]/";
  }

  std::string count() {
    std::string bounds;
    while (!skip("}")) bounds += take();
    if (bounds.find_first_not_of("0123456789, ") != std::string::npos)
      fail<InvalidArgument>("line {}: expected a count such as {{2,5}}", line_);
    return "{" + bounds + "}";
  }

  std::string_view rest_;
  int line_ = 1;
};

struct Rule {
  std::vector<Word> body;
  std::vector<Rule*> users;
  int recursive_uses = 0;  // Of rules that recurse, or that are not yet known not to.
  size_t number = 0;
};

using Rules = std::map<std::string, Rule>;

Rules split_rules(const std::vector<Word>& words) {
  Rules rules;
  Rule* current = nullptr;
  for (size_t i = 0; i < words.size(); ++i) {
    const Word& word = words[i];
    if (word.kind == Word::kName && i + 1 < words.size() && words[i + 1].kind == Word::kDefines) {
      const auto [rule, is_new] = rules.emplace(word.text, Rule{.number = rules.size()});
      if (!is_new) fail<InvalidArgument>("line {}: {} is defined twice", word.line, word.text);
      current = &rule->second;
      ++i;
    } else if (word.kind == Word::kDefines || current == nullptr) {
      fail<InvalidArgument>("line {}: a rule begins with a name and ::=", word.line);
    } else {
      current->body.push_back(word);
    }
  }
  if (!rules.contains("root")) fail<InvalidArgument>("it has no rule named root");
  return rules;
}

void find_recursion(Rules& rules) {
  std::vector<const Rule*> regular;
  for (auto& [name, rule] : rules) {
    for (const Word& word : rule.body) {
      if (word.kind != Word::kName) continue;
      const auto used = rules.find(word.text);
      if (used == rules.end())
        fail<InvalidArgument>("line {}: there is no rule {:.100}", word.line, word.text);
      used->second.users.push_back(&rule);
      ++rule.recursive_uses;
    }
    if (rule.recursive_uses == 0) regular.push_back(&rule);
  }
  for (size_t i = 0; i < regular.size(); ++i) {
    for (Rule* user : regular[i]->users) {
      if (--user->recursive_uses == 0) regular.push_back(user);
    }
  }
}

// Capitals make a terminal, which is matched as one regular expression: far faster than a rule.
std::string lark_name(const Rules& rules, const std::string& name) {
  const Rule& rule = rules.at(name);
  std::string result = fmt::format("r{}_{}", rule.number, name);
  for (char& c : result)
    c = static_cast<char>(rule.recursive_uses == 0 ? std::toupper(c) : std::tolower(c));
  return result;
}

}  // namespace

bool is_gbnf(std::string_view text) { return GbnfReader(text).begins_rule(); }

std::string gbnf_to_lark(std::string_view text) {
  Rules rules = split_rules(GbnfReader(text).words());
  find_recursion(rules);
  std::string lark = "start: " + lark_name(rules, "root");
  for (const auto& [name, rule] : rules) {
    lark += "\n" + lark_name(rules, name) + ":";
    for (const Word& word : rule.body)
      lark += " " + (word.kind == Word::kName ? lark_name(rules, word.text) : word.text);
  }
  return lark;
}

}  // namespace lockstep::grammar

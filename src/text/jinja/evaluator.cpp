#include "text/jinja/evaluator.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <span>
#include <utility>

#include "text/jinja/builtins.h"
#include "text/jinja/lexer.h"
#include "text/jinja/nesting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace lockstep::text::jinja {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxNesting = 500;
constexpr size_t kMaxArguments = 256;
constexpr size_t kBytesPerStep = 64;
// No variable of a template can have this name.
constexpr std::string_view kCaptured = "<captured>";

/// The variables of the template, of one turn of a loop, or of one call of a macro.
struct Scope {
  const Scope* parent = nullptr;
  Namespace variables;
};

Value loop_variable(const List& items, int64_t index) {
  static const List kNames = {"index0", "index",    "revindex0", "revindex", "first", "last",
                              "length", "previtem", "nextitem",  "depth",    "depth0"};
  static const Value kNoItem = Value::undefined("an item beyond the loop");
  const int64_t left = std::ssize(items) - index;
  const Value& previous = index > 0 ? items[index - 1] : kNoItem;
  const Value& next = left > 1 ? items[index + 1] : kNoItem;
  const Value values[] = {index,        index + 1, left - 1, left,       index == 0, left == 1,
                          index + left, previous,  next,     int64_t{1}, int64_t{0}};
  Dict entries;
  entries.reserve(kNames.size());
  for (size_t i = 0; i < kNames.size(); ++i) entries.emplace_back(kNames[i], values[i]);
  return entries;
}

/// The bytes that it takes to find or copy the items of a value, but not what is inside them.
size_t shallow_weight(const Value& value) {
  if (value.is_list()) return value.as_list().size() * sizeof(Value);
  return value.is_dict() ? value.as_dict().size() * sizeof(Value) : value.weight();
}

class Evaluator {
 public:
  Evaluator(Namespace variables, int64_t max_steps)
      : root_{.variables = std::move(variables)}, max_steps_(max_steps) {}

  std::string render(const Block& program) && {
    try {
      run(program, root_);
    } catch (const Refusal&) {
      throw;
    } catch (const InvalidArgument& error) {
      fail_at(line_, error.what());
    }
    return std::move(output_);
  }

 private:
  void spend(size_t bytes = 0) {
    steps_ += 1 + static_cast<int64_t>(bytes / kBytesPerStep);
    if (steps_ > max_steps_) fail<InvalidArgument>("exceeded the limit of {} steps", max_steps_);
  }

  // Statements

  Jump run(const Block& block, Scope& scope) {
    const Nesting nesting(depth_, kMaxNesting);
    for (const Statement& statement : block) {
      line_ = statement.line;
      const Jump jump = std::visit([&](const auto& action) { return this->run(action, scope); },
                                   statement.action);
      if (jump != Jump::kNone) return jump;
    }
    return Jump::kNone;
  }

  static Jump run(Jump jump, Scope& /*scope*/) { return jump; }

  Jump run(const Output& output, Scope& scope) {
    const std::string text = to_string(evaluate(output.value, output.captured, scope));
    spend(text.size());
    require_within_size_limit(output_.size() + text.size());
    output_ += text;
    return Jump::kNone;
  }

  Jump run(const Set& set, Scope& scope) {
    assign(set.target, evaluate(set.value, set.captured, scope), scope);
    return Jump::kNone;
  }

  Jump run(const If& choice, Scope& scope) {
    for (const If::Branch& branch : choice.branches) {
      if (evaluate(branch.condition, scope).truthy()) return run(branch.body, scope);
    }
    return run(choice.otherwise, scope);
  }

  Jump run(const For& loop, Scope& scope) {
    const List items = items_of(loop, scope);
    // As in Jinja, a turn that ends in break or continue doesn't keep `else` from running.
    bool completed_a_turn = false;
    for (int64_t index = 0; index < std::ssize(items); ++index) {
      Scope turn{&scope, {{"loop", loop_variable(items, index)}}};
      spend(shallow_weight(turn.variables.begin()->second));
      assign(loop.target, items[index], turn);
      const Jump jump = run(loop.body, turn);
      if (jump == Jump::kBreak) break;
      completed_a_turn |= jump == Jump::kNone;
    }
    Scope inner{&scope};
    return completed_a_turn ? Jump::kNone : run(loop.otherwise, inner);
  }

  Jump run(const Macro& macro, Scope& scope) {
    spend();
    scope.variables[macro.name] = Value::function(
        [this, &macro](const Arguments& arguments) { return call_macro(macro, arguments); });
    return Jump::kNone;
  }

  List items_of(const For& loop, const Scope& scope) {
    List items = evaluate(loop.sequence, scope).items();
    spend(items.size() * sizeof(Value));
    if (!loop.condition) return items;
    std::erase_if(items, [&](const Value& item) {
      Scope turn{&scope};
      assign(loop.target, item, turn);
      return !evaluate(*loop.condition, turn).truthy();
    });
    return items;
  }

  void assign(const Expression& target, const Value& value, Scope& scope) {
    if (target.kind == Kind::kVariable) {
      scope.variables[target.name] = value;
    } else if (target.kind == Kind::kAttribute) {
      evaluate(target.operands[0], scope).as_namespace()[target.name] = value;
    } else {
      const List items = value.items();
      if (items.size() != target.operands.size()) {
        fail<InvalidArgument>("cannot unpack {} values into {}", items.size(),
                              target.operands.size());
      }
      for (size_t i = 0; i < items.size(); ++i) assign(target.operands[i], items[i], scope);
    }
  }

  /// Runs a block, and returns what it would have printed.
  Value capture(const Block& block, Scope& scope) {
    const size_t start = output_.size();
    const int line = line_;
    run(block, scope);
    line_ = line;
    Value text = output_.substr(start);
    output_.resize(start);
    return text;
  }

  Value call_macro(const Macro& macro, const Arguments& arguments) {
    std::vector<Parameter> parameters;
    parameters.reserve(macro.parameters.size());
    for (const Macro::Formal& formal : macro.parameters) {
      parameters.push_back({formal.name, Value::undefined(formal.name)});
    }
    List values(parameters.size());
    spend(values.size() * kBytesPerStep);
    arguments.bind(parameters, values);
    Scope scope{&root_};
    for (size_t i = 0; i < values.size(); ++i) {
      const auto& [name, fallback] = macro.parameters[i];
      const bool is_given = i < arguments.positional.size() || arguments.keyword(name) != nullptr;
      scope.variables[name] = is_given || !fallback ? values[i] : evaluate(*fallback, scope);
    }
    return capture(macro.body, scope);
  }

  // Expressions

  Value evaluate(const Expression& value, const std::optional<Block>& body, const Scope& scope) {
    if (!body) return evaluate(value, scope);
    Scope inner{&scope};
    Value text = capture(*body, inner);
    inner.variables[std::string(kCaptured)] = std::move(text);
    return evaluate(value, inner);
  }

  Value evaluate(const Expression& node, const Scope& scope) {
    const Nesting nesting(depth_, kMaxNesting);
    spend();
    const auto operand = [&](size_t index) { return evaluate(node.operands[index], scope); };
    switch (node.kind) {
      case Kind::kLiteral: return node.literal;
      case Kind::kVariable: return look_up(node.name, scope);
      case Kind::kCapture: return look_up(kCaptured, scope);
      case Kind::kKeyword:
      case Kind::kSpread: return operand(0);
      case Kind::kNot: return !operand(0).truthy();
      case Kind::kConditional: return operand(operand(1).truthy() ? 0 : 2);
      case Kind::kAnd:
      case Kind::kOr: {
        const Value left = operand(0);
        return left.truthy() == (node.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kComparison: return evaluate_comparison(node, scope);
      case Kind::kCall:
      case Kind::kFilter:
      case Kind::kTest: return evaluate_call(node, scope);
      default: return evaluate_operation(node, scope);
    }
  }

  /// The kinds that need all of their operands.
  Value evaluate_operation(const Expression& node, const Scope& scope) {
    List operands;
    for (const Expression& operand : node.operands) operands.push_back(evaluate(operand, scope));
    if (node.kind == Kind::kAttribute || node.kind == Kind::kItem) {
      spend(operands[0].is_list() ? 0 : shallow_weight(operands[0]));
      if (node.kind == Kind::kItem) return get_item(operands[0], operands[1]);
      return get_attribute(operands[0], node.literal);
    }
    for (const Value& operand : operands) spend(shallow_weight(operand));
    Value result = build(node, std::move(operands));
    spend(shallow_weight(result));
    return result;
  }

  static Value build(const Expression& node, List operands) {
    switch (node.kind) {
      case Kind::kList: return operands;
      case Kind::kTuple: return {std::move(operands), Value::Type::kTuple};
      case Kind::kSlice: return slice(operands[0], operands[1], operands[2], operands[3]);
      case Kind::kArithmetic: return calculate(node.name, operands[0], operands[1]);
      case Kind::kSign:
        if (operands[0].is_integer()) return calculate(node.name, int64_t{0}, operands[0]);
        return node.name == "-" ? -operands[0].as_double() : operands[0].as_double();
      default: break;
    }
    Dict entries;
    for (size_t i = 0; i < operands.size(); i += 2) put(entries, operands[i], operands[i + 1]);
    return entries;
  }

  bool evaluate_comparison(const Expression& node, const Scope& scope) {
    Value left = evaluate(node.operands[0], scope);
    for (size_t i = 1; i < node.operands.size(); ++i) {
      const std::string& op = node.literal.as_list()[i - 1].as_string();
      Value right = evaluate(node.operands[i], scope);
      spend(op.ends_with("in") ? right.weight() : std::min(left.weight(), right.weight()));
      if (!compare(op, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Arguments evaluate_arguments(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& argument : std::span(call.operands).subspan(1)) {
      Value value = evaluate(argument, scope);
      if (argument.kind == Kind::kKeyword) {
        arguments.keywords.emplace_back(argument.name, std::move(value));
      } else if (argument.kind != Kind::kSpread) {
        arguments.positional.push_back(std::move(value));
      } else if (argument.name == "*") {
        std::ranges::move(value.items(), std::back_inserter(arguments.positional));
      } else {
        std::ranges::copy(value.as_dict(), std::back_inserter(arguments.keywords));
      }
      if (arguments.positional.size() + arguments.keywords.size() > kMaxArguments) {
        fail<InvalidArgument>("a call exceeds the limit of {} arguments", kMaxArguments);
      }
    }
    return arguments;
  }

  Value evaluate_call(const Expression& node, const Scope& scope) {
    const Value subject = evaluate(node.operands[0], scope);
    const Arguments arguments = evaluate_arguments(node, scope);
    if (node.kind == Kind::kTest) {
      spend(arguments.weight());
      return apply_test(node.name, subject, arguments);
    }
    // Templates ask for the number of messages at every message.
    const bool reads_subject = node.name != "length" || subject.is_string();
    spend(reads_subject ? subject.weight() : 0);
    // A filter such as `select` reads its arguments for each item.
    if (subject.is_list()) spend(subject.as_list().size() * arguments.weight());
    for (const Value& argument : arguments.positional) spend(shallow_weight(argument));
    Value result = node.kind == Kind::kFilter ? apply_filter(node.name, subject, arguments)
                                              : subject.as_function()(arguments);
    spend(shallow_weight(result));
    return result;
  }

  Value look_up(std::string_view name, const Scope& innermost) {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent) {
      const auto variable = scope->variables.find(name);
      if (variable != scope->variables.end()) return variable->second;
    }
    if (name == "namespace")
      return Value::function(std::bind_front(&Evaluator::new_namespace, this));
    if (std::optional<Value> global = find_global(name)) return *std::move(global);
    return Value::undefined(name);
  }

  Value new_namespace(const Arguments& arguments) {
    Namespace& attributes = namespaces_.emplace_back();
    for (auto& [name, value] : make_dict(arguments)) {
      spend(2 * kBytesPerStep);
      attributes[name.as_string()] = std::move(value);
    }
    return &attributes;
  }

  Scope root_;
  std::deque<Namespace> namespaces_;
  std::string output_;
  int64_t max_steps_;
  int64_t steps_ = 0;
  int depth_ = 0;
  int line_ = 0;
};

}  // namespace

std::string render(const Block& program, Namespace variables, int64_t max_steps) {
  return Evaluator(std::move(variables), max_steps).render(program);
}

}  // namespace lockstep::text::jinja

#include "text/jinja/expression_parser.h"

#include <charconv>

namespace lockstep::text::jinja {
namespace {

using Kind = Expression::Kind;

// A chain such as a + b + c grows the tree without recursion, so its height is checked too.
void adopt(Expression& parent, Expression child) {
  parent.height = std::max(parent.height, child.height + 1);
  require_nesting_within(parent.height, TokenStream::kMaxNesting);
  parent.operands.push_back(std::move(child));
}

template <typename... Operands>
Expression node(Kind kind, std::string_view name, Operands&&... operands) {
  Expression result{.kind = kind, .name = std::string(name)};
  (adopt(result, std::forward<Operands>(operands)), ...);
  return result;
}

Expression literal(Value value) { return {.literal = std::move(value)}; }

Expression attribute(Expression object, const std::string& name) {
  Expression result = node(Kind::kAttribute, name, std::move(object));
  result.literal = name;
  return result;
}

template <typename Number>
Expression number(std::string_view text) {
  Number value{};
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
    fail<InvalidArgument>("the number {} is out of range", text);
  }
  return literal(value);
}

Expression named(const std::string& name) {
  if (name == "true" || name == "True") return literal(true);
  if (name == "false" || name == "False") return literal(false);
  if (name == "none" || name == "None") return literal({});
  return node(Kind::kVariable, name);
}

}  // namespace

Expression ExpressionParser::tuple(Rule item) {
  Expression first = (this->*item)();
  if (!tokens_.at(",")) return first;
  Expression result = node(Kind::kTuple, "", std::move(first));
  while (tokens_.accept(",") && !tokens_.at_any({")", "}}", "%}"})) adopt(result, (this->*item)());
  return result;
}

Expression ExpressionParser::conditional() {
  const Nesting nesting = tokens_.nest();
  Expression result = disjunction();
  while (tokens_.accept("if")) {
    result = node(Kind::kConditional, "", std::move(result), disjunction());
    adopt(result, tokens_.accept("else") ? conditional() : literal(Value::undefined("else")));
  }
  return result;
}

Expression ExpressionParser::target() {
  const Nesting nesting = tokens_.nest();
  if (tokens_.accept("(")) {
    Expression targets = tuple(&ExpressionParser::target);
    tokens_.expect(")");
    return targets;
  }
  Expression variable = node(Kind::kVariable, tokens_.expect_name());
  if (!tokens_.accept(".")) return variable;
  return attribute(std::move(variable), tokens_.expect_name());
}

Expression ExpressionParser::chain(Kind kind, std::initializer_list<std::string_view> operators,
                                   Rule side) {
  Expression result = (this->*side)();
  while (tokens_.at_any(operators)) {
    const std::string& op = tokens_.next().text;
    result = node(kind, op, std::move(result), (this->*side)());
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  return chain(Kind::kOr, {"or"}, &ExpressionParser::conjunction);
}

Expression ExpressionParser::conjunction() {
  return chain(Kind::kAnd, {"and"}, &ExpressionParser::negation);
}

Expression ExpressionParser::negation() {
  if (!tokens_.accept("not")) return comparison();
  const Nesting nesting = tokens_.nest();
  return node(Kind::kNot, "", negation());
}

Expression ExpressionParser::comparison() {
  Expression first = sum();
  const auto at_operator = [&] {
    return tokens_.at_any({"==", "!=", "<", "<=", ">", ">=", "in"}) ||
           (tokens_.at("not") && tokens_.at("in", 1));
  };
  if (!at_operator()) return first;
  Expression result = node(Kind::kComparison, "", std::move(first));
  List operators;
  while (at_operator()) {
    const std::string prefix = tokens_.accept("not") ? "not " : "";
    operators.emplace_back(prefix + tokens_.next().text);
    adopt(result, sum());
  }
  result.literal = std::move(operators);
  return result;
}

Expression ExpressionParser::sum() {
  return chain(Kind::kArithmetic, {"+", "-"}, &ExpressionParser::concatenation);
}

Expression ExpressionParser::concatenation() {
  return chain(Kind::kArithmetic, {"~"}, &ExpressionParser::product);
}

Expression ExpressionParser::product() {
  return chain(Kind::kArithmetic, {"*", "/", "//", "%"}, &ExpressionParser::power);
}

Expression ExpressionParser::power() {
  return chain(Kind::kArithmetic, {"**"}, &ExpressionParser::filtered);
}

Expression ExpressionParser::filtered() {
  Expression result = signed_operand();
  while (tokens_.at_any({"|", "is"})) {
    result = tokens_.next().text == "|" ? filter(std::move(result)) : test(std::move(result));
  }
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  return with_arguments(node(Kind::kFilter, tokens_.expect_name(), std::move(subject)));
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = tokens_.accept("not");
  Expression result = node(Kind::kTest, tokens_.expect_name(), std::move(subject));
  // One argument needs no brackets: `n is divisibleby 3`.
  const bool at_value = tokens_.peek().kind != Token::Kind::kSymbol || tokens_.at_any({"[", "{"});
  if (at_value && !tokens_.at_any({"else", "or", "and"})) {
    adopt(result, operand());
  } else {
    result = with_arguments(std::move(result));
  }
  return negated ? node(Kind::kNot, "", std::move(result)) : std::move(result);
}

Expression ExpressionParser::signed_operand() {
  if (!tokens_.at_any({"+", "-"})) return operand();
  const Nesting nesting = tokens_.nest();
  const std::string& sign = tokens_.next().text;
  return node(Kind::kSign, sign, signed_operand());
}

Expression ExpressionParser::operand() {
  Expression result = atom();
  while (tokens_.at_any({".", "[", "("})) {
    if (tokens_.accept("[")) {
      result = subscript(std::move(result));
    } else if (!tokens_.accept(".")) {
      result = with_arguments(node(Kind::kCall, "", std::move(result)));
    } else if (tokens_.peek().kind == Token::Kind::kNumber) {
      result = node(Kind::kItem, "", std::move(result), atom());
    } else {
      result = attribute(std::move(result), tokens_.expect_name());
    }
  }
  return result;
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return tokens_.at_any({":", "]"}) ? literal({}) : conditional(); };
  Expression result = node(Kind::kItem, "", std::move(object), bound());
  if (tokens_.accept(":")) {
    result.kind = Kind::kSlice;
    adopt(result, bound());
    adopt(result, tokens_.accept(":") ? bound() : literal({}));
  }
  tokens_.expect("]");
  return result;
}

Expression ExpressionParser::with_arguments(Expression call) {
  if (!tokens_.accept("(")) return call;
  tokens_.read_list(")", [&] {
    if (tokens_.at_any({"*", "**"})) {
      const std::string& stars = tokens_.next().text;
      return adopt(call, node(Kind::kSpread, stars, conditional()));
    }
    if (!tokens_.at("=", 1)) return adopt(call, conditional());
    const std::string& name = tokens_.expect_name();
    tokens_.expect("=");
    adopt(call, node(Kind::kKeyword, name, conditional()));
  });
  return call;
}

Expression ExpressionParser::atom() {
  const Token& token = tokens_.peek();
  if (token.kind == Token::Kind::kName) return named(tokens_.next().text);
  if (token.kind == Token::Kind::kNumber) {
    const bool is_integer = tokens_.next().text.find_first_of(".eE") == std::string::npos;
    return is_integer ? number<int64_t>(token.text) : number<double>(token.text);
  }
  if (token.kind != Token::Kind::kString) return collection();
  std::string text;
  while (tokens_.peek().kind == Token::Kind::kString) text += tokens_.next().text;
  return literal(std::move(text));
}

Expression ExpressionParser::collection() {
  Expression result;
  if (tokens_.accept("(")) {
    result = tokens_.at(")") ? node(Kind::kTuple, "") : tuple();
    tokens_.expect(")");
  } else if (tokens_.accept("[")) {
    result.kind = Kind::kList;
    tokens_.read_list("]", [&] { adopt(result, conditional()); });
  } else if (tokens_.accept("{")) {
    result.kind = Kind::kDict;
    tokens_.read_list("}", [&] {
      adopt(result, conditional());
      tokens_.expect(":");
      adopt(result, conditional());
    });
  } else {
    tokens_.fail_expecting("an expression");
  }
  return result;
}

}  // namespace lockstep::text::jinja

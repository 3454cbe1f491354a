#include "text/jinja/parser.h"

#include <utility>

#include "text/jinja/expression_parser.h"
#include "text/jinja/token_stream.h"

namespace lockstep::text::jinja {
namespace {

using Action = decltype(Statement::action);

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : tokens_(source) {}

  Block run() {
    try {
      Block block;
      while (tokens_.peek().kind != Token::Kind::kEnd) block.push_back(statement());
      return block;
    } catch (const InvalidArgument& error) {
      fail_at(tokens_.peek().line, error.what());
    }
  }

 private:
  /// The innermost block that has variables of its own.
  enum class Context { kTemplate, kLoop, kOther };

  Statement statement() {
    const Nesting nesting = tokens_.nest();
    const int line = tokens_.peek().line;
    if (tokens_.peek().kind == Token::Kind::kText) {
      return {Output{.value = {.literal = tokens_.next().text}}, line};
    }
    const bool is_output = tokens_.next().text == "{{";
    Statement result{is_output ? Output{expressions_.tuple()} : tag(), line};
    tokens_.expect(is_output ? "}}" : "%}");
    return result;
  }

  Action tag() {
    const std::string& name = tokens_.expect_name();
    if (name == "if") return if_tag();
    if (name == "for") return for_tag();
    if (name == "set") return set_tag();
    if (name == "macro") return macro_tag();
    if (name == "filter") return filter_tag();
    if (name == "generation") return Output{capture(), scoped_body("endgeneration")};
    if (name == "break" || name == "continue") {
      if (context_ != Context::kLoop) fail<InvalidArgument>("'{}' is outside a loop", name);
      return name == "break" ? Jump::kBreak : Jump::kContinue;
    }
    fail<InvalidArgument>("the tag '{}' is misplaced or not supported", name);
  }

  /// Reads from the end of a tag up to the name of the next that is one of `ends`.
  Block body(std::initializer_list<std::string_view> ends, Context context) {
    tokens_.accept(":");
    tokens_.expect("%}");
    const Context outer = std::exchange(context_, context);
    Block block;
    while (!tokens_.at("{%") || !tokens_.at_any(ends, 1)) {
      if (tokens_.peek().kind == Token::Kind::kEnd) {
        tokens_.fail_expecting(fmt::format("'{}'", *std::rbegin(ends)));
      }
      block.push_back(statement());
    }
    tokens_.next();
    context_ = outer;
    return block;
  }

  Block scoped_body(std::string_view end) {
    Block block = body({end}, Context::kOther);
    tokens_.expect(end);
    return block;
  }

  If if_tag() {
    If result;
    do {
      Expression condition = expressions_.tuple(&ExpressionParser::disjunction);
      result.branches.push_back({std::move(condition), body({"elif", "else", "endif"}, context_)});
    } while (tokens_.accept("elif"));
    if (tokens_.accept("else")) result.otherwise = body({"endif"}, context_);
    tokens_.expect("endif");
    return result;
  }

  For for_tag() {
    For result{.target = expressions_.tuple(&ExpressionParser::target)};
    tokens_.expect("in");
    result.sequence = expressions_.tuple(&ExpressionParser::disjunction);
    if (tokens_.accept("if")) result.condition = expressions_.conditional();
    if (tokens_.at("recursive")) fail<InvalidArgument>("recursive loops are not supported");
    result.body = body({"else", "endfor"}, Context::kLoop);
    if (tokens_.accept("else")) result.otherwise = body({"endfor"}, Context::kOther);
    tokens_.expect("endfor");
    return result;
  }

  Set set_tag() {
    Expression target = expressions_.tuple(&ExpressionParser::target);
    if (tokens_.accept("=")) return {std::move(target), expressions_.tuple()};
    return {std::move(target), filters(capture()), scoped_body("endset")};
  }

  Output filter_tag() {
    return {filters(expressions_.filter(capture())), scoped_body("endfilter")};
  }

  Macro macro_tag() {
    // It would be a closure that could outlive the variables it sees.
    if (context_ != Context::kTemplate) {
      fail<InvalidArgument>("a macro inside a loop or another macro is not supported");
    }
    Macro result{.name = tokens_.expect_name()};
    tokens_.expect("(");
    tokens_.read_list(")", [&] {
      result.parameters.push_back({tokens_.expect_name()});
      if (tokens_.accept("=")) result.parameters.back().fallback = expressions_.conditional();
    });
    result.body = scoped_body("endmacro");
    return result;
  }

  static Expression capture() { return {.kind = Expression::Kind::kCapture}; }

  Expression filters(Expression subject) {
    while (tokens_.accept("|")) subject = expressions_.filter(std::move(subject));
    return subject;
  }

  TokenStream tokens_;
  ExpressionParser expressions_{tokens_};
  Context context_ = Context::kTemplate;
};

}  // namespace

Block parse(std::string_view source) { return StatementParser(source).run(); }

}  // namespace lockstep::text::jinja

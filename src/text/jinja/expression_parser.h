#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "text/jinja/syntax.h"
#include "text/jinja/token_stream.h"

namespace lockstep::text::jinja {

/// Recursive descent, with Jinja's precedence. The rules are listed from the loosest down.
class ExpressionParser {
 public:
  using Rule = Expression (ExpressionParser::*)();

  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  /// One `item`, or a tuple of them if there are commas.
  Expression tuple(Rule item = &ExpressionParser::conditional);
  Expression conditional();
  Expression disjunction();
  /// What `set` or `for` assigns to.
  Expression target();
  /// name(arguments), after the bar.
  Expression filter(Expression subject);

 private:
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_operand();
  Expression operand();
  Expression atom();

  Expression chain(Expression::Kind kind, std::initializer_list<std::string_view> operators,
                   Rule side);
  Expression test(Expression subject);
  Expression subscript(Expression object);
  Expression with_arguments(Expression call);
  Expression collection();

  TokenStream& tokens_;
};

}  // namespace lockstep::text::jinja

#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "text/jinja/value.h"

/// The tree of a parsed template.
namespace lockstep::text::jinja {

struct Expression {
  /// Each with its operands.
  enum class Kind {
    kLiteral,
    kVariable,
    kList,         ///< The items.
    kTuple,        ///< The items.
    kDict,         ///< Key, value, key, value...
    kAttribute,    ///< The object; `literal` is the attribute.
    kItem,         ///< The object and the key.
    kSlice,        ///< The object, start, stop and step.
    kCall,         ///< The function, then the arguments.
    kFilter,       ///< The subject, then the arguments.
    kTest,         ///< The subject, then the arguments.
    kKeyword,      ///< The value of an argument that is passed by `name`.
    kSpread,       ///< A list or dict of arguments; `name` is * or **.
    kSign,         ///< A number; `name` is + or -.
    kArithmetic,   ///< Left and right; `name` is the operator.
    kComparison,   ///< Two or more; `literal` lists the operators between them.
    kNot,          ///< One.
    kAnd,          ///< Left and right.
    kOr,           ///< Left and right.
    kConditional,  ///< The value if true, the condition, and the value if false.
    kCapture,      ///< None: it stands for the output of the enclosing block.
  };

  Kind kind = Kind::kLiteral;
  std::string name;
  std::vector<Expression> operands;
  Value literal;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

/// {{ value }}, or plain text as a literal. A `filter` or `generation` block captures its body.
struct Output {
  Expression value;
  std::optional<Block> captured;
};

/// {% set target = value %}, or with a body to capture. The target is a variable, a tuple of
/// targets, or an attribute of a namespace.
struct Set {
  Expression target;
  Expression value;
  std::optional<Block> captured;
};

struct If {
  struct Branch {
    Expression condition;
    Block body;
  };

  std::vector<Branch> branches;
  Block otherwise;
};

struct For {
  Expression target;
  Expression sequence;
  std::optional<Expression> condition;
  Block body;
  Block otherwise;
};

struct Macro {
  struct Formal {
    std::string name;
    std::optional<Expression> fallback;
  };

  std::string name;
  std::vector<Formal> parameters;
  Block body;
};

enum class Jump { kNone, kBreak, kContinue };

struct Statement {
  std::variant<Output, Set, If, For, Macro, Jump> action;
  int line = 0;
};

}  // namespace lockstep::text::jinja

#pragma once

#include <string>
#include <string_view>

/// GBNF, which llama.cpp, XGrammar and SGLang's `ebnf` take, rewritten in Lark's notation.
namespace lockstep::grammar {

/// Whether its first rule is written with "::=".
bool is_gbnf(std::string_view text);
/// Throws InvalidArgument, naming the line.
std::string gbnf_to_lark(std::string_view text);

}  // namespace lockstep::grammar

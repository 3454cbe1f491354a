#include "grammar/compiler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <random>

#include "grammar/gbnf.h"
#include "lockstep/error.h"

namespace lockstep::grammar {
namespace {

class GrammarCache : public testing::Test {
 protected:
  std::weak_ptr<const Grammar> compile(size_t number, size_t padding = 0) {
    return compiler_.grammar_of(
        {.grammar = "start: /.+/ #" + std::to_string(number) + std::string(padding, ' ')});
  }

 private:
  Compiler compiler_{text::Tokenizer::load(MODEL_FOLDER), 64};
};

TEST_F(GrammarCache, KeepsThoseThatWereUsedLast) {
  const auto first = compile(0);
  const auto second = compile(1);
  for (size_t i = 2; i < Compiler::kMostGrammars; ++i) compile(i);
  EXPECT_EQ(compile(0).lock(), first.lock());
  EXPECT_FALSE(second.expired());
  compile(Compiler::kMostGrammars);
  EXPECT_FALSE(first.expired());
  EXPECT_TRUE(second.expired());
}

TEST_F(GrammarCache, KeepsFewerLargeOnes) {
  constexpr size_t kEighth = Compiler::kMostSourceBytes / 8;
  const auto first = compile(0, kEighth);
  for (size_t i = 1; i < 7; ++i) compile(i, kEighth);
  EXPECT_FALSE(first.expired());
  compile(7, kEighth);
  EXPECT_TRUE(first.expired());
}

// A stray character must not end a pattern early, or begin a rule of its own.
RC_GTEST_PROP(Gbnf, IsRefusedOrKeepsItsRulesApart, (uint32_t seed)) {
  constexpr std::string_view kStray = "\"[]\\/-^{}#\n :=|(a\x7F";
  std::string text = "root ::= a{1,2} | \"/\\\"\" [^a-z\\]] # b\na ::= ( . root )?";
  std::mt19937 random(seed);
  for (int i = 0; i < 2; ++i)
    text.insert(random() % text.size(), 1, kStray[random() % kStray.size()]);
  try {
    const std::string lark = gbnf_to_lark(text);
    RC_ASSERT(std::ranges::count(lark, '\n') <= 2);
    RC_ASSERT(std::ranges::count(lark, '/') % 2 == 0);
  } catch (const InvalidArgument& error) {
    RC_ASSERT(!std::string_view(error.what()).empty());
  }
}

}  // namespace
}  // namespace lockstep::grammar

#include "grammar/compiler.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace lockstep::grammar

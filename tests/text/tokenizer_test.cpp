// What has no reference: errors, streaming and stop strings. test_tokenizer.py has the rest.

#include "text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <thread>

#include "base/json/json.h"
#include "support/expect_error.h"
#include "support/temp_dir.h"
#include "text/mutate.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/output_text.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

using testing::ElementsAre;
using Ids = std::vector<TokenId>;

enum : TokenId { kBos, kSpace, kA, kB, kAb, kSpaceAb, kNewline, kC3, kA9, kFF, kNumTokens };

// In the manner of Llama 2. C3 A9 is "é".
constexpr std::string_view kFile = R"({
  "added_tokens": [{"id": 0, "content": "<s>", "special": true, "lstrip": false}],
  "normalizer": {"type": "NFC"},
  "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"Regex": "\\p{N}{1,3}|[^\\s\\d]\\u000A"}, "behavior": "Isolated"},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}]},
  "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [0]}},
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
  "decoder": {"type": "Sequence", "decoders": [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
    {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
  "model": {"type": "BPE", "byte_fallback": true, "merges": ["a b", ["▁", "ab"]],
    "vocab": {"<s>": 0, "▁": 1, "a": 2, "b": 3, "ab": 4, "▁ab": 5,
              "<0x0A>": 6, "<0xC3>": 7, "<0xA9>": 8, "<0xFF>": 9}}})";

std::shared_ptr<const Tokenizer> load_file(std::string_view file) {
  const TempDir folder;
  folder.write("tokenizer.json", file);
  return Tokenizer::load(folder.path());
}

std::string edited(std::string_view old, std::string_view replacement) {
  return std::string(kFile).replace(kFile.find(old), old.size(), replacement);
}

const Tokenizer& tiny() {
  static const std::shared_ptr<const Tokenizer> tokenizer = load_file(kFile);
  return *tokenizer;
}

TEST(Bpe, SeesThatALongWordCannotFitWithoutEncodingIt) {
  const Bpe model(Json::parse(kFile).at("model"));
  EXPECT_TRUE(model.needs_more_tokens(std::string(1000, 'a'), 100));
  EXPECT_TRUE(model.needs_more_tokens(std::string(1000, '\n'), 100));
  EXPECT_FALSE(model.needs_more_tokens(std::string(1000, '?'), 100));  // All of it is dropped.
}

TEST(Tokenizer, EncodesAndDecodes) {
  const Ids ids = tiny().encode("ab ba\ne\u0301", true);
  EXPECT_THAT(ids, ElementsAre(kBos, kSpaceAb, kSpace, kB, kA, kNewline, kC3, kA9));
  EXPECT_EQ(tiny().decode(ids, true), "ab ba\né");
  EXPECT_EQ(tiny().decode(ids, false), "<s> ab ba\né");
  EXPECT_EQ(tiny().decode(Ids{-1, kA, kNumTokens, 1 << 30}, false), "a");
}

TEST(Tokenizer, IsNullWithoutItsFile) { EXPECT_EQ(Tokenizer::load(TempDir().path()), nullptr); }

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  for (const char* text : {"a\xFF", "a\xC3", "a\xC0\x80", "a\xED\xA0\x80", "a\xF4\x90\x80\x80"}) {
    EXPECT_ERROR(tiny().encode(text, false), InvalidArgument, "not valid UTF-8 at byte 2");
  }
}

TEST(Tokenizer, NamesWhatIsUnsupportedOrDamaged) {
  const std::array<std::string_view, 3> cases[] = {
      {"BPE", "Unigram", "the model Unigram is not supported"},
      {"NFC", "Precompiled", "the normalizer Precompiled is not supported"},
      {"Metaspace", "Whitespace", "the pre-tokenizer Whitespace is not supported"},
      {"TemplateProcessing", "BertProcessing", "the post-processor BertProcessing is not"},
      {"ByteFallback", "CTC", "the decoder CTC is not supported"},
      {R"("stop": 0)", R"("stop": 1)", "the decoder Strip is not supported"},
      {R"("byte_fallback": true)", R"("dropout": 0.1)", "BPE with a dropout is not supported"},
      {"Isolated", "Other", "the split behavior \"Other\" is not supported"},
      {"p{N}", "h", "\\h in the pattern"},
      {"p{N}", "p{Greek}", "the property Greek in the pattern"},
      {"p{N}", "p{N}[a-z&&b]", "an intersection of classes other than"},
      {"p{N}", "p{N}[^a-z&&[b]]", "an intersection of classes other than"},
      {"p{N}", "p{N}[a-z&&[b]c]", "an intersection of classes other than"},
      {"{1,3}", "{1,3}+", "a repeated interval"},
      {"{1,3}", "(", "missing closing parenthesis"},
      {"a b", "b a", "a merge needs \"ba\""},
      {"a b", "ab", "is not a pair of tokens"},
      {R"("b": 3)", R"("b": 2)", "two tokens have the id 2"},
      {R"("b": 3)", R"("b": 2000000000)", "the token id 2000000000 is not in"},
      {"vocab", "words", "tokenizer.json: \"vocab\" is missing"},
      {"9}}}", "9", "tokenizer.json: invalid JSON"},
  };
  for (const auto& edit : cases) {
    EXPECT_ERROR(load_file(edited(edit[0], edit[1])), ModelError, std::string(edit[2]));
  }
}

TEST(Tokenizer, ServesManyThreads) {
  const std::string text = "ab 1234 é\n<s>ba";
  const Ids expected = tiny().encode(text, true);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 500; ++i) ASSERT_EQ(tiny().encode(text, true), expected);
    });
  }
}

RC_GTEST_PROP(Tokenizer, WorksOrRefusesWhateverTheFileHolds, ()) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    const std::string file =
        mutate(std::string(kFile), {"", " ", "1", "-1", "a", "\\\\", "*", "é"});
    try {
      const auto tokenizer = load_file(file);
      RC_ASSERT(utf8::is_valid(tokenizer->decode(tokenizer->encode("ab 12<s> é\n", true), false)));
    } catch (const ModelError& error) {
      RC_ASSERT(std::string_view(error.what()).find("tokenizer.json") != std::string_view::npos);
    }
  }
}

/// What a client sees: the text taken after each token and at the end, and the stop string.
struct Stream {
  Stream(const Ids& ids, const SamplingParams& params, const Ids& prompt = {}) {
    OutputText output(tiny(), prompt, params);
    for (const TokenId id : ids) {
      stop = output.push(id, std::ssize(pieces) >= params.min_tokens);
      pieces.push_back(output.take());
      if (stop) break;
    }
    output.finish();
    pieces.push_back(output.take());
  }

  std::vector<std::string> pieces;
  std::optional<std::string> stop;
};

TEST(OutputText, KeepsTheLeadingSpaceAfterAPrompt) {
  EXPECT_THAT(Stream({kSpaceAb}, {}, {kBos, kA}).pieces, ElementsAre(" ab", ""));
  EXPECT_THAT(Stream({kSpaceAb}, {}, {kBos}).pieces, ElementsAre("ab", ""));
}

TEST(OutputText, TakesNoBytesFromThePrompt) {
  EXPECT_THAT(Stream({kA}, {}, {kC3}).pieces, ElementsAre("a", ""));
}

TEST(OutputText, HoldsBackOnlyWhatMayBecomeAStop) {
  const Stream stream({kB, kA, kA, kB, kB, kA}, {.stop = {"aba", ""}});
  EXPECT_THAT(stream.pieces, ElementsAre("b", "", "a", "", "abb", "", "a"));
  EXPECT_EQ(stream.stop, std::nullopt);
}

TEST(OutputText, StopsAtTheStringThatStartsFirst) {
  const Stream stream({kB, kSpaceAb, kA}, {.stop = {"a", " ab"}});
  EXPECT_THAT(stream.pieces, ElementsAre("b", "", ""));
  EXPECT_EQ(stream.stop, " ab");
}

TEST(OutputText, StopsAtAFallbackByteWithoutWaitingForItsRunToEnd) {
  const Stream stream({kA, kNewline, kFF}, {.stop = {"\n"}, .include_stop_str_in_output = true});
  EXPECT_THAT(stream.pieces, ElementsAre("a", "\n", ""));
}

TEST(OutputText, PassesOverStopsBeforeMinTokens) {
  const Stream stream({kA, kB, kA}, {.min_tokens = 1, .stop = {"a"}});
  EXPECT_THAT(stream.pieces, ElementsAre("a", "b", "", ""));
}

TEST(OutputText, StopsAtASpecialTokenThatItLeavesOut) {
  const Stream stream({kB, kA, kBos, kB, kA}, {.stop = {"a<s>ba"}});
  EXPECT_THAT(stream.pieces, ElementsAre("b", "", "", "", "", ""));
  EXPECT_EQ(stream.stop, "a<s>ba");
  EXPECT_THAT(Stream({kA, kBos, kA, kB}, {.stop = {"<s>b", "s"}}).pieces,
              ElementsAre("a", "", "a", "b", ""));
}

RC_GTEST_PROP(OutputText, StopsAtTheSameTokenWithAndWithoutSpecialTokens, (bool include_stop)) {
  const auto ids = *rc::gen::container<Ids>(rc::gen::element<TokenId>(kBos, kA, kB, kAb));
  SamplingParams params{.include_stop_str_in_output = include_stop, .skip_special_tokens = false};
  params.stop = {*rc::gen::element<std::string>("<s>", "ab<s>", "<s>ba", "a<s><s>a", "<s>a<s>b")};
  const Stream shown(ids, params);
  params.skip_special_tokens = true;
  const Stream skipped(ids, params);
  const auto text_of = [](const Stream& stream) {
    std::string text;
    for (const std::string& piece : stream.pieces) text += piece;
    return text;
  };
  std::string expected = text_of(shown);
  std::erase_if(expected, [](char letter) { return letter != 'a' && letter != 'b'; });
  RC_ASSERT(skipped.pieces.size() == shown.pieces.size());
  RC_ASSERT(text_of(skipped) == expected);
}

/// The slow way: decodes every prefix until one holds a stop string.
std::string text_until_stop(const Ids& ids, const SamplingParams& params) {
  for (size_t count = 1; count <= ids.size(); ++count) {
    const std::string text = tiny().decode(std::span(ids).first(count), true);
    const auto first = std::ranges::min_element(
        params.stop, {}, [&](const std::string& stop) { return text.find(stop); });
    if (first == params.stop.end() || text.find(*first) == std::string::npos) continue;
    const size_t kept = params.include_stop_str_in_output ? first->size() : 0;
    return text.substr(0, text.find(*first) + kept);
  }
  return tiny().decode(ids, true);
}

RC_GTEST_PROP(OutputText, AddsUpToTheCutTextHoweverItIsTaken, (bool include_stop)) {
  const auto ids = *rc::gen::container<Ids>(
      rc::gen::resize(rc::kNominalSize, rc::gen::inRange<TokenId>(0, kNumTokens + 1)));
  SamplingParams params{.include_stop_str_in_output = include_stop};
  for (const char* stop : {"aba", "b ", "\n\n", "é", "a\n", "bab a", "ab ab"}) {
    if (draw_below(3) == 0) params.stop.emplace_back(stop);
  }
  OutputText output(tiny(), {}, params);
  std::string text;
  for (const TokenId id : ids) {
    if (output.push(id, true)) break;
    if (draw_below(2) == 0) text += output.take();
    RC_ASSERT(utf8::is_valid(text));
  }
  output.finish();
  RC_ASSERT(text + output.take() == text_until_stop(ids, params));
}

}  // namespace
}  // namespace lockstep::text

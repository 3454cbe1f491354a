#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "base/json/json.h"
#include "base/wire.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

TEST(Json, KeepsOrderAndLargeIntegers) {
  const std::string text = R"({"b":[1,-2.5,"é\n",null,true],"a":{},"c":18446744073709551615})";
  EXPECT_EQ(Json::parse(text).dump(), text);
  EXPECT_EQ(Json::parse(R"({"a":[1],"b":[]})").dump(1), "{\n \"a\": [\n  1\n ],\n \"b\": []\n}");
}

RC_GTEST_PROP(Json, KeepsNumbersAsTheyWereWritten, ()) {
  const auto item = rc::gen::element<std::string>(
      "0", "-7", "1.10", "1E+5", "-0.0", "1e-999", "1e999", "NaN", "Infinity", "-Infinity", "true",
      "170141183460469231731687303715884105729", "0.1234567890123456789012345678901",
      std::string(400, '9'), R"("NaN 1")", R"("\" 1,\\")", R"({"1":NaN})");
  std::string text = "[" + *item;
  for (int n = *rc::gen::inRange(0, 8); n > 0; --n) text += "," + *item;
  text += "]";
  RC_ASSERT(Json::parse(text).dump() == text);
  RC_ASSERT(Json::parse(Json::parse(text).dump(2)) == Json::parse(text));
}

TEST(Json, ComparesNumbersByTheirValues) {
  EXPECT_TRUE(Json::parse("0.50") == Json(0.5));
  EXPECT_TRUE(Json::parse("18446744073709551616") != Json::parse("18446744073709551617"));
  EXPECT_EQ(Json::parse("1e3").as_int(), 1000);
}

TEST(Json, NamesWhatIsWrong) {
  EXPECT_ERROR(Json::parse("{\"a\":}"), InvalidArgument, "at byte 6: unexpected '}'");
  EXPECT_ERROR(Json::parse(std::string(100000, '[')), InvalidArgument, "limit of 64");
  EXPECT_ERROR(Json::parse(std::string("1\0x", 3)), InvalidArgument, "NUL");
  EXPECT_ERROR(Json::parse("1e999").as_double(), InvalidArgument, "a finite number, not 1e999");
  EXPECT_ERROR(Json::parse("NaN").as_double(), InvalidArgument, "a finite number, not NaN");
  EXPECT_ERROR(Json::parse("9223372036854775808").as_int(), InvalidArgument, "below 2^63");
  for (const char* text : {"01e999", "1.e999", "1e999x", "-NaN", "nan", "NaN NaN", "{NaN:1}"}) {
    EXPECT_ERROR(Json::parse(text), InvalidArgument, "invalid JSON");
  }
  EXPECT_ERROR(Json::parse("2.5").as_int(), InvalidArgument, "expected an integer, not 2.5");
  EXPECT_ERROR(Json::parse("{}").at("x"), InvalidArgument, "\"x\" is missing");
}

TEST(Json, PrintsWhatJsonCannotHold) {
  EXPECT_EQ(Json("a\xC3").dump(), "\"a\xEF\xBF\xBD\"");
  EXPECT_EQ(Json(-HUGE_VAL).dump(), "null");
}

RC_GTEST_PROP(Json, FloatsReadBackExactly, (uint32_t bits)) {
  const auto value = std::bit_cast<float>(bits);
  RC_PRE(std::isfinite(value));
  RC_ASSERT(Json::parse(Json(value).dump()).as_double() == double{value});
}

struct Message {
  std::vector<std::string> names;
  std::map<int, double> table;
  std::optional<bool> flag;
  std::variant<std::monostate, std::vector<int>> payload;

  bool operator==(const Message&) const = default;
};

RC_GTEST_PROP(Wire, RoundTripsAndRefusesEveryTruncation,
              (const std::vector<std::string>& names, const std::vector<int>& numbers)) {
  const Message message{names, {{3, 0.5}}, true, numbers};
  const std::string bytes = wire::encode(message);
  RC_ASSERT(wire::decode<Message>(bytes) == message);
  const size_t cut = *rc::gen::inRange<size_t>(0, bytes.size());
  RC_ASSERT_THROWS_AS(wire::decode<Message>(bytes.substr(0, cut)), Error);
}

struct Letter {
  uint8_t sent = 0;
  uint8_t kept = 0;
};

void wire_fields(auto& archive, Letter& letter) { archive(letter.sent); }

TEST(Wire, AStructIsItsMembersInOrderUnlessItNamesThoseThatTravel) {
  struct Envelope {
    uint16_t stamp = 0;
    Letter letter;
    std::string address;
  };
  const std::string bytes = wire::encode(Envelope{0x0102, {.sent = 3, .kept = 4}, "a"});
  EXPECT_EQ(bytes, std::string("\2\1\3\1\0\0\0\0\0\0\0a", 12));
  EXPECT_EQ(wire::decode<Envelope>(bytes).letter.kept, 0);
}

}  // namespace
}  // namespace lockstep

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "base/json.h"
#include "base/wire.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

TEST(Json, KeepsOrderAndLargeIntegers) {
  const std::string text = R"({"b":[1,-2.5,"é\n",null,true],"a":{},"c":18446744073709551615})";
  EXPECT_EQ(Json::parse(text).dump(), text);
  EXPECT_EQ(Json::parse(R"({"a":[1],"b":[]})").dump(1), "{\n \"a\": [\n  1\n ],\n \"b\": []\n}");
}

TEST(Json, NamesWhatIsWrong) {
  EXPECT_ERROR(Json::parse("{\"a\":}"), InvalidArgument, "at byte 6: unexpected '}'");
  EXPECT_ERROR(Json::parse(std::string(100000, '[')), InvalidArgument, "limit of 64");
  EXPECT_ERROR(Json::parse(std::string("1\0x", 3)), InvalidArgument, "NUL");
  EXPECT_ERROR(Json::parse("1e999"), InvalidArgument, "number overflow");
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

void wire_fields(auto& archive, Message& m) { archive(m.names, m.table, m.flag, m.payload); }

RC_GTEST_PROP(Wire, RoundTripsAndRefusesEveryTruncation,
              (const std::vector<std::string>& names, const std::vector<int>& numbers)) {
  const Message message{names, {{3, 0.5}}, true, numbers};
  const std::string bytes = wire::encode(message);
  RC_ASSERT(wire::decode<Message>(bytes) == message);
  const size_t cut = *rc::gen::inRange<size_t>(0, bytes.size());
  RC_ASSERT_THROWS_AS(wire::decode<Message>(bytes.substr(0, cut)), Error);
}

}  // namespace
}  // namespace lockstep

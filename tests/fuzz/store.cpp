// The input is all that one client sends to the store.

#include <string>

#include "base/wire.h"
#include "comm/store/store_protocol.h"
#include "comm/store/store_table.h"
#include "fuzz/target.h"

namespace lockstep::fuzz {
namespace {

using comm::store_protocol::kMagic;
using comm::store_protocol::Verb;

template <typename... Fields>
std::string encoded(const Fields&... fields) {
  return (wire::encode(fields) + ...);
}

struct Outcome {
  std::string answers;
  bool dropped = false;

  bool operator==(const Outcome&) const = default;
};

Outcome converse(comm::StoreTable& table, std::string_view requests, size_t piece,
                 comm::StoreSession session = {}) {
  for (size_t sent = 0; sent < requests.size(); sent += piece) {
    session.input += requests.substr(sent, piece);
    try {
      table.serve(session);
    } catch (const Error&) {
      return {session.output, true};
    }
    require(session.input.size() < session.needed, "only an incomplete request is left over");
  }
  table.serve_wait(session);
  return {session.output};
}

std::string count_keys(comm::StoreTable& table) {
  return converse(table, encoded(Verb::kValidate, kMagic, Verb::kCount), 64).answers;
}

void check_next_client_is_served(comm::StoreTable& table) {
  const std::string key = "k";
  const std::string requests =
      encoded(Verb::kValidate, kMagic, Verb::kSet, key, std::string("4"), Verb::kAppend, key,
              std::string("1"), Verb::kAdd, key, int64_t{1}, Verb::kGet, key);
  const Outcome expected{encoded(int64_t{42}, std::string("42"))};
  require(converse(table, requests, requests.size()) == expected, "the next client is served");
}

void check_gate_holds(std::string_view input) {
  comm::StoreTable table(comm::JobSecret("unguessable"));
  converse(table, input, input.size(), {.challenge = "fresh"});
  require(count_keys(table) == encoded(int64_t{0}), "nothing is set without the secret");
}

void check_store(std::string_view input) {
  check_gate_holds(input);
  comm::StoreTable table;
  const Outcome whole = converse(table, input, input.size());
  if (!input.starts_with(encoded(Verb::kValidate, kMagic))) {
    require(whole.answers.empty(), "a stranger gets no answer");
    require(count_keys(table) == encoded(int64_t{0}), "a stranger sets nothing");
  }
  comm::StoreTable twin;
  const Outcome in_pieces = converse(twin, input, 1 + input.size() % 61);
  require(in_pieces == whole, "answers don't depend on how the requests are cut");
  require(count_keys(twin) == count_keys(table), "half a request has no effect");
  check_next_client_is_served(table);
}

}  // namespace
}  // namespace lockstep::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::check_store(lockstep::fuzz::as_text(data, size));
  return 0;
}

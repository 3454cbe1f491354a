#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "comm/store/job_secret.h"
#include "comm/store/store_protocol.h"

namespace lockstep::comm {

/// One client of the store, as the protocol sees it.
struct StoreSession {
  std::string input;
  std::string output;
  /// A request that came in pieces isn't parsed again until the input is this long.
  size_t needed = 1;
  bool validated = false;
  /// Set until the client has proved that it holds the job's secret.
  std::optional<std::string> challenge;
  /// It has given a wrong proof, or tried to do without one.
  bool turned_away = false;
  std::optional<std::vector<std::string>> awaited;
};

/// The store's content and its answers to requests, without any I/O.
class StoreTable {
 public:
  explicit StoreTable(JobSecret secret = {}) : secret_(std::move(secret)) {}

  /// Answers the complete requests in the session's input. Throws Error at one that is malformed.
  void serve(StoreSession& session);
  /// Answers the session's wait if its keys now exist.
  void serve_wait(StoreSession& session) const;

 private:
  class Request;

  void answer(Request& request, StoreSession& session);
  void answer_at_gate(store_protocol::Verb op, Request& request, StoreSession& session) const;
  std::string_view value_of(const std::string& key) const;
  bool contains_all(const std::vector<std::string>& keys) const;
  std::string compare_set(Request& request);
  int64_t add(Request& request);
  void append(Request& request);
  void multi_set(Request& request);

  JobSecret secret_;
  std::unordered_map<std::string, std::string> values_;
};

}  // namespace lockstep::comm

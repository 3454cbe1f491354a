#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/request.h"

namespace lockstep::protocol {

/// Over all the prompts of one request.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t weight_version = 0;  ///< The latest.
};

/// What is new of one query's output.
struct News {
  size_t query = 0;
  RequestOutput output;
  double seconds = 0;  ///< From the request's arrival to the latest of it.
};

/// Turns one request's outputs into JSON: one value, or the events of a stream.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  /// The value's text, in order. The news has one whole sample, and a query's first has its prompt.
  virtual std::string whole_part(News news, const Usage& usage) = 0;
  virtual std::string whole_end() const = 0;

  virtual std::vector<std::string> events(News news) = 0;
  virtual std::vector<std::string> last_events(const Usage& usage) = 0;
  /// What the stream calls one of those events, if anything.
  virtual std::string_view name_of(std::string_view /*event*/) const { return {}; }
  /// Whether each event has all of its sample so far, which the format then keeps.
  virtual bool repeats_samples() const = 0;

  /// What it keeps of the request.
  virtual int64_t bytes() const = 0;
};

}  // namespace lockstep::protocol

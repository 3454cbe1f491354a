#include "comm/store/store_table.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/wire.h"

namespace lockstep::comm {
namespace {

using namespace store_protocol;

// These bound the memory that one connection can tie up.
constexpr size_t kMaxBufferBytes = 8 * kMaxBlobBytes;
constexpr size_t kMaxBytesAtGate = 256;
constexpr size_t kMaxKeys = 1 << 17;

struct Incomplete {
  size_t needed;
};

template <typename T>
void reply(StoreSession& session, const T& value) {
  session.output += wire::encode(value);
  if (session.output.size() > (session.challenge ? kMaxBytesAtGate : kMaxBufferBytes))
    fail("it doesn't read its answers");
}

}  // namespace

/// Reads one request, and throws Incomplete if the rest of it has yet to arrive. So a request takes
/// effect only after its last argument has been read.
class StoreTable::Request {
 public:
  Request(std::string_view bytes, size_t max_bytes) : bytes_(bytes), max_bytes_(max_bytes) {}

  size_t length() const { return used_; }

  template <typename T>
  T number() {
    return wire::decode<T>(take(sizeof(T)));
  }

  std::string blob() { return std::string(take(bounded(kMaxBlobBytes))); }

  std::vector<std::string> blobs(size_t per_item = 1) {
    std::vector<std::string> items;
    for (size_t left = bounded(kMaxKeys) * per_item; left > 0; --left) items.push_back(blob());
    return items;
  }

 private:
  size_t bounded(size_t limit) {
    const auto length = number<uint64_t>();
    if (length > limit) fail("a length of {} is over the limit of {}", length, limit);
    return length;
  }

  std::string_view take(size_t count) {
    used_ += count;
    if (used_ > max_bytes_) fail("a request is longer than {} bytes", max_bytes_);
    if (used_ > bytes_.size()) throw Incomplete{used_};
    return bytes_.substr(used_ - count, count);
  }

  std::string_view bytes_;
  size_t max_bytes_;
  size_t used_ = 0;
};

void StoreTable::serve(StoreSession& session) {
  std::string_view rest = session.input;
  while (rest.size() >= session.needed) {
    Request request(rest, session.challenge ? kMaxBytesAtGate : kMaxBufferBytes);
    try {
      answer(request, session);
      rest.remove_prefix(request.length());
      session.needed = 1;
    } catch (const Incomplete& incomplete) {
      session.needed = incomplete.needed;
    }
  }
  session.input.erase(0, session.input.size() - rest.size());
}

void StoreTable::serve_wait(StoreSession& session) const {
  if (!session.awaited || !contains_all(*session.awaited)) return;
  session.awaited.reset();
  session.output += wire::encode(kPresent);
}

void StoreTable::answer(Request& request, StoreSession& session) {
  const auto op = request.number<Verb>();
  if (!session.validated && op != Verb::kValidate) fail("it is no client of a store");
  if (session.challenge && op != Verb::kValidate) return answer_at_gate(op, request, session);
  switch (op) {
    case Verb::kValidate:
      if (request.number<uint32_t>() != kMagic) fail("it is no client of a store");
      session.validated = true;
      return;
    case Verb::kSet: {
      std::string key = request.blob();
      values_.insert_or_assign(std::move(key), request.blob());
      return;
    }
    case Verb::kCompareSet: return reply(session, compare_set(request));
    case Verb::kGet: return reply(session, std::string(value_of(request.blob())));
    case Verb::kAdd: return reply(session, add(request));
    case Verb::kCheck: return reply(session, contains_all(request.blobs()) ? kPresent : kAbsent);
    case Verb::kWait: session.awaited = request.blobs(); return serve_wait(session);
    case Verb::kCount: return reply(session, static_cast<int64_t>(values_.size()));
    case Verb::kDelete: return reply(session, static_cast<int64_t>(values_.erase(request.blob())));
    case Verb::kAppend: return append(request);
    case Verb::kMultiGet:
      for (const std::string& key : request.blobs()) reply(session, std::string(value_of(key)));
      return;
    case Verb::kMultiSet: return multi_set(request);
    case Verb::kCancelWait: session.awaited.reset(); return reply(session, kCancelled);
    case Verb::kPing: return reply(session, request.number<uint32_t>());
    case Verb::kChallenge:
    case Verb::kProve: break;
  }
  fail("the operation {} is unknown", static_cast<int>(op));
}

void StoreTable::answer_at_gate(Verb op, Request& request, StoreSession& session) const {
  if (session.turned_away) fail("it has had its chance");
  if (op == Verb::kCheck && request.blobs() == std::vector{std::string(kGateKey)}) {
    return reply(session, kPresent);
  }
  if (op == Verb::kChallenge) return reply(session, *session.challenge);
  if (op == Verb::kProve && secret_.verify(statement(*session.challenge), request.blob())) {
    session.challenge.reset();
    return reply(session, kAdmitted);
  }
  session.turned_away = true;
  if (op != Verb::kProve) fail("it has not proved that it holds the job's secret");
  reply(session, kRefused);
}

std::string_view StoreTable::value_of(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::string_view() : found->second;
}

bool StoreTable::contains_all(const std::vector<std::string>& keys) const {
  return std::ranges::all_of(keys, [&](const std::string& key) { return values_.contains(key); });
}

std::string StoreTable::compare_set(Request& request) {
  const std::string key = request.blob();
  std::string expected = request.blob();
  std::string desired = request.blob();
  if (!values_.contains(key) && !expected.empty()) return expected;
  std::string& value = values_[key];
  if (value == expected) value = std::move(desired);
  return value;
}

int64_t StoreTable::add(Request& request) {
  const std::string key = request.blob();
  const auto amount = request.number<int64_t>();
  std::string& text = values_.try_emplace(key, "0").first->second;
  int64_t sum = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), sum);
  if (error != std::errc() || end != text.data() + text.size()) fail("it adds to no number");
  if (__builtin_add_overflow(sum, amount, &sum)) fail("it makes a counter overflow");
  text = std::to_string(sum);
  return sum;
}

void StoreTable::append(Request& request) {
  const std::string key = request.blob();
  const std::string tail = request.blob();
  std::string& value = values_[key];
  if (value.size() + tail.size() > kMaxBlobBytes) fail("it makes a value longer than 8 MiB");
  value += tail;
}

void StoreTable::multi_set(Request& request) {
  std::vector<std::string> pairs = request.blobs(2);
  for (size_t i = 0; i < pairs.size(); i += 2) values_[pairs[i]] = std::move(pairs[i + 1]);
}

}  // namespace lockstep::comm

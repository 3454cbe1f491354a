#include "comm/store/store_client.h"

#include <vector>

#include "base/error.h"
#include "base/wire.h"

namespace lockstep::comm {
namespace {

using namespace store_protocol;
using Keys = std::vector<std::string>;

std::string checked_blob(std::string_view bytes) {
  if (bytes.size() > kMaxBlobBytes) {
    fail<InvalidArgument>("the store takes keys and values up to 8 MiB, not {} bytes",
                          bytes.size());
  }
  return std::string(bytes);
}

template <typename... Fields>
std::string encode_request(const Fields&... fields) {
  wire::Writer writer;
  writer(fields...);
  return writer.take();
}

}  // namespace

void check_port(int port) {
  if (port < 1 || port > 65535) fail<InvalidArgument>("the port {} is not from 1 to 65535", port);
}

void check_timeout(Seconds timeout) {
  if (!(timeout.count() > 0)) {
    fail<InvalidArgument>("the timeout must be positive, not {} s", timeout.count());
  }
}

void Backoff::pause(const net::Event* cancel) {
  net::wait_any({}, {Deadline::after(next_), cancel});
  next_ = std::min(next_ * 1.5, Seconds(0.1));
}

StoreClient::StoreClient(Options options)
    : options_(std::move(options)), socket_(net::connect_tcp(options_.address, limit())) {
  const auto gate =
      ask<uint8_t>(Verb::kValidate, kMagic, Verb::kCheck, Keys{std::string(kGateKey)});
  if (gate != kPresent && gate != kAbsent) lose_connection("it doesn't speak the protocol");
  if (gate == kPresent) prove_secret();
}

void StoreClient::prove_secret() {
  const std::string proof = options_.secret.sign(statement(ask<std::string>(Verb::kChallenge)));
  if (ask<uint8_t>(Verb::kProve, proof) == kAdmitted) return;
  fail<InvalidArgument>(
      "the store at {} turned this process away, since the two have no secret in common; {}",
      to_string(options_.address), kSecretRemedy);
}

void StoreClient::announce() {
  const std::lock_guard lock(mutex_);
  ask<int64_t>(Verb::kAdd, std::string("init/"), int64_t{1});
}

void StoreClient::set(std::string_view key, std::string_view value) {
  write(Verb::kSet, key, value);
}

void StoreClient::append(std::string_view key, std::string_view value) {
  write(Verb::kAppend, key, value);
}

std::string StoreClient::get(std::string_view key) {
  const std::lock_guard lock(mutex_);
  await_key(full_key(key));
  return ask<std::string>(Verb::kGet, full_key(key));
}

int64_t StoreClient::add(std::string_view key, int64_t amount) {
  const std::lock_guard lock(mutex_);
  return ask<int64_t>(Verb::kAdd, full_key(key), amount);
}

std::string StoreClient::compare_set(std::string_view key, std::string_view expected,
                                     std::string_view desired) {
  const std::lock_guard lock(mutex_);
  return ask<std::string>(Verb::kCompareSet, full_key(key), checked_blob(expected),
                          checked_blob(desired));
}

bool StoreClient::contains(std::string_view key) {
  const std::lock_guard lock(mutex_);
  return ask<uint8_t>(Verb::kCheck, Keys{full_key(key)}) == kPresent;
}

bool StoreClient::remove(std::string_view key) {
  const std::lock_guard lock(mutex_);
  return ask<int64_t>(Verb::kDelete, full_key(key)) != 0;
}

template <typename Reply, typename... Fields>
Reply StoreClient::ask(const Fields&... fields) {
  send(encode_request(fields...));
  return receive<Reply>();
}

void StoreClient::write(Verb op, std::string_view key, std::string_view value) {
  const std::lock_guard lock(mutex_);
  // A write has no answer, so a count follows it to show that it has taken effect.
  ask<int64_t>(op, full_key(key), checked_blob(value), Verb::kCount);
}

void StoreClient::await_key(const std::string& key) {
  send(encode_request(Verb::kWait, Keys{key}));
  if (net::wait_for(socket_, POLLIN, limit())) {
    if (receive<uint8_t>() != kPresent) lose_connection("it doesn't speak the protocol");
    return;
  }
  if (ask<uint8_t>(Verb::kCancelWait) == kCancelled) {
    fail<CommError>("nobody set the key '{}' in the store at {} within {} s", key.substr(1),
                    to_string(options_.address), options_.timeout.count());
  }
  receive<uint8_t>();  // The key came after all, just ahead of the cancellation's answer.
}

void StoreClient::send(std::string_view bytes) {
  if (!loss_.empty()) throw CommError(loss_);
  const net::Limit until = limit();
  while (!bytes.empty()) {
    pollfd entry{socket_.get(), POLLOUT, 0};
    if (!net::wait_any({&entry, 1}, until)) lose_connection("it doesn't answer");
    if ((entry.revents & (POLLERR | POLLHUP)) != 0) lose_connection("it closed the connection");
    bytes.remove_prefix(net::send_some(socket_, bytes));
  }
}

template <typename T>
T StoreClient::receive() {
  if constexpr (std::is_same_v<T, std::string>) {
    const auto length = receive<uint64_t>();
    if (length > kMaxBlobBytes) lose_connection("it sent a value of more than 8 MiB");
    return receive_bytes(length);
  } else {
    return wire::decode<T>(receive_bytes(sizeof(T)));
  }
}

std::string StoreClient::receive_bytes(size_t count) {
  const net::Limit until = limit();
  while (input_.size() < count) {
    if (!net::wait_for(socket_, POLLIN, until)) lose_connection("it doesn't answer");
    if (net::receive_some(socket_, input_).closed) lose_connection("it closed the connection");
  }
  if (input_.size() > count + kMaxBlobBytes) lose_connection("it doesn't speak the protocol");
  std::string bytes = input_.substr(0, count);
  input_.erase(0, count);
  return bytes;
}

// Requests and answers are out of step from here on, so every later call fails too.
void StoreClient::lose_connection(std::string_view why) {
  loss_ = fmt::format("lost the store at {}: {}", to_string(options_.address), why);
  throw CommError(loss_);
}

net::Limit StoreClient::limit() const {
  return {Deadline::after(options_.timeout), options_.cancel.get()};
}

// torch's client puts a slash first, and both must see the same keys.
std::string StoreClient::full_key(std::string_view key) const {
  return checked_blob(fmt::format("/{}{}", options_.prefix, key));
}

std::unique_ptr<Store> connect_store(const std::string& host, int port, Seconds timeout,
                                     const std::string& secret) {
  check_port(port);
  check_timeout(timeout);
  const Deadline deadline = Deadline::after(timeout);
  for (Backoff backoff;; backoff.pause(nullptr)) {
    try {
      auto client = std::make_unique<StoreClient>(
          StoreClient::Options{{host, port}, "", timeout, nullptr, JobSecret(secret)});
      client->announce();
      return client;
    } catch (const CommError& error) {
      if (!deadline.passed()) continue;
      fail<CommError>("no store answered within {} s: {}", timeout.count(), error.what());
    }
  }
}

}  // namespace lockstep::comm

#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "base/os/socket.h"
#include "comm/store/job_secret.h"
#include "comm/store/store_protocol.h"
#include "lockstep/comm/store.h"

namespace lockstep::comm {

/// These throw InvalidArgument.
void check_port(int port);
void check_timeout(Seconds timeout);

/// Pauses between attempts to reach a server that may not be up yet, each longer than the last.
class Backoff {
 public:
  void pause(const net::Event* cancel);

 private:
  Seconds next_{0.001};
};

class StoreClient final : public Store {
 public:
  struct Options {
    net::Address address;
    /// Put before every key.
    std::string prefix;
    /// For each call.
    Seconds timeout = kDefaultTimeout;
    /// Once set, it makes every call throw.
    std::shared_ptr<const net::Event> cancel;
    JobSecret secret;
  };

  /// Makes one attempt to connect. Throws InvalidArgument if the store turns the secret down.
  explicit StoreClient(Options options);

  /// Counts this client as torch's own do: a torch server may wait until all of its job have come.
  void announce();
  /// The address from which this host reaches the store.
  std::string local_host() const { return net::local_address(socket_).host; }

  void set(std::string_view key, std::string_view value) override;
  void append(std::string_view key, std::string_view value) override;
  std::string get(std::string_view key) override;
  int64_t add(std::string_view key, int64_t amount) override;
  std::string compare_set(std::string_view key, std::string_view expected,
                          std::string_view desired) override;
  bool contains(std::string_view key) override;
  bool remove(std::string_view key) override;

 private:
  using Verb = store_protocol::Verb;

  /// Sends the fields and reads the reply. The caller holds the mutex.
  template <typename Reply, typename... Fields>
  Reply ask(const Fields&... fields);
  void prove_secret();
  void write(Verb op, std::string_view key, std::string_view value);
  void await_key(const std::string& key);
  void send(std::string_view bytes);
  template <typename T>
  T receive();
  std::string receive_bytes(size_t count);
  [[noreturn]] void lose_connection(std::string_view why);
  net::Limit limit() const;
  std::string full_key(std::string_view key) const;

  Options options_;
  std::mutex mutex_;
  Fd socket_;
  std::string input_;
  std::string loss_;
};

}  // namespace lockstep::comm

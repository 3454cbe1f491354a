#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "lockstep/export.h"
#include "lockstep/plugin/store.h"

namespace lockstep::comm {

using Seconds = std::chrono::duration<double>;

inline constexpr Seconds kDefaultTimeout{300};

/// 128 random bits as text, for a process that hands a job's secret to the others.
LOCKSTEP_API std::string random_secret();

/// Serves a store on a thread of its own, in the protocol of torch's TCPStore. Its clients prove
/// that they hold `secret`, which is as in WorldOptions.
class LOCKSTEP_API StoreServer {
 public:
  /// Listens on that address alone. Port 0 picks a free one. Throws CommError.
  explicit StoreServer(const std::string& host = "127.0.0.1", int port = 0,
                       const std::string& secret = "");
  ~StoreServer();

  int port() const;

 private:
  class LOCKSTEP_HIDDEN Impl;
  std::unique_ptr<Impl> impl_;
};

/// A client of a StoreServer or of torch's TCPStore. Waits for the server to come up.
LOCKSTEP_API std::unique_ptr<Store> connect_store(const std::string& host, int port,
                                                  Seconds timeout = kDefaultTimeout,
                                                  const std::string& secret = "");

}  // namespace lockstep::comm

#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "comm/control/channel.h"
#include "comm/transport/call.h"
#include "comm/world/resource.h"
#include "lockstep/comm/group.h"

namespace lockstep::comm {

class Setup;

/// "tp" for "tp:0".
std::string_view base_name(std::string_view group_name);

/// A group's options with defaults filled in and values in one spelling.
struct BackendChoice {
  BackendChoice(const Setup& setup, const GroupOptions& given, const std::string& group_name);

  /// Whether the library understands every option, and so can tell when two choices are equal.
  bool understood() const { return options.size() == 1; }
  std::string describe() const;

  std::string name;
  BackendOptions options;
  size_t buffer_bytes = 0;
  BackendFactory factory;
};

/// A backend under supervision: its calls are numbered and recorded, and any that goes wrong fails
/// the job. Several groups may share one.
class Communicator final : public Resource {
 public:
  /// A collective step of the setup.
  Communicator(Setup& setup, World::Impl& world, const BackendChoice& choice, std::string name);
  ~Communicator() override;

  /// Returns the number under which the group of that name makes its calls.
  int enrol(const std::string& group);

  /// Runs `body(backend)` as one call of the group with that name and number.
  template <typename Body>
  void run(const std::string& group, int number, const Call& call, const Body& body) {
    const std::lock_guard lock(mutex_);
    log_.record(number, call);
    guard(group, body);
  }

  /// The same for what is no call of its own, such as the wait for the last one.
  template <typename Body>
  void supervise(const std::string& group, const Body& body) {
    const std::lock_guard lock(mutex_);
    guard(group, body);
  }

  const std::string& backend_name() const { return backend_name_; }
  Device device() const { return device_; }
  bool usable() const { return !channel_.stopped(); }
  /// Ends the call that another thread is in, and with it the communicator.
  void interrupt(const std::string& reason) { channel_.stop(reason); }
  void close(const std::string& reason) override;

  std::string recent_calls(std::string_view indent);
  uint64_t history();

 private:
  template <typename Body>
  void guard(const std::string& group, const Body& body) {
    group_ = &group;
    try {
      channel_.throw_if_stopped();
      body(*backend_);
    } catch (const std::exception& error) {
      fail_call(error);
    }
    group_ = nullptr;
  }

  /// Returns false if neither the platform nor a plugin has a complete backend of that name.
  bool create_foreign_backend(Setup& setup, World::Impl& world, const BackendChoice& choice);
  std::string activity() const;
  [[noreturn]] void fail_call(const std::exception& error);
  void release_backend();

  /// The group that made it.
  std::string name_;
  std::string backend_name_;
  Device device_;
  std::mutex mutex_;
  /// The group whose call is under way.
  const std::string* group_ = nullptr;
  CallLog log_;
  bool failure_logged_ = false;
  Channel channel_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace lockstep::comm

#include "comm/world/communicator.h"

#include <fmt/ranges.h>

#include <charconv>

#include "base/error.h"
#include "base/os/log.h"
#include "base/os/plugins.h"
#include "comm/control/setup.h"
#include "comm/store/job_secret.h"
#include "comm/transport/host_backend.h"
#include "comm/world/world.h"

namespace lockstep::comm {
namespace {

constexpr const char* kBufferSize = "buffer_size";

size_t default_buffer_bytes(const std::string& group_name) {
  // Replicas exchange little more than counts of tokens.
  return base_name(group_name) == "dp" ? 64 << 10 : 512 << 10;
}

size_t parse_buffer_bytes(const std::string& text) {
  size_t bytes = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), bytes);
  if (error != std::errc() || end != text.data() + text.size() || bytes < 1 || bytes > 1 << 30) {
    fail<InvalidArgument>("buffer_size must be a number of bytes up to 1 GiB, not '{}'", text);
  }
  return bytes;
}

bool is_built_in(const std::string& name) {
  return name == "auto" || name == "shm" || name == "gloo";
}

}  // namespace

std::string_view base_name(std::string_view group_name) {
  return group_name.substr(0, group_name.find(':'));
}

std::vector<std::string> known_backends() {
  std::vector<std::string> names = {"auto", "shm"};
  for (std::string& name : plugins::backend_names()) names.push_back(std::move(name));
  return names;
}

BackendChoice::BackendChoice(const Setup& setup, const GroupOptions& given,
                             const std::string& group_name)
    : name(given.backend), options(given.backend_options), factory(given.create_backend) {
  const auto size = options.find(kBufferSize);
  buffer_bytes =
      size == options.end() ? default_buffer_bytes(group_name) : parse_buffer_bytes(size->second);
  options[kBufferSize] = std::to_string(buffer_bytes);

  bool all_local = true;
  for (int member = 0; member < setup.size(); ++member) all_local &= setup.is_local(member);
  if (name == "auto" && all_local) name = "shm";
}

std::string BackendChoice::describe() const { return fmt::format("{} {}", name, options); }

Communicator::Communicator(Setup& setup, World::Impl& world, const BackendChoice& choice,
                           std::string name)
    : name_(std::move(name)),
      backend_name_(choice.name),
      log_(setup.size()),
      channel_(setup.watcher(), setup.next_id(), Channel::Patience::kTimeout,
               [this] { return activity(); }) {
  if (!is_built_in(choice.name) && create_foreign_backend(setup, world, choice)) return;
  if (choice.name != "auto" && choice.name != "shm" && !plugins::find_transport(choice.name)) {
    fail<InvalidArgument>("the backend '{}' is unknown; the known ones are {}{}", choice.name,
                          fmt::join(known_backends(), ", "),
                          choice.name == "gloo" ? ". Install libgloo-dev and build again" : "");
  }
  if (!choice.understood()) {
    fail<InvalidArgument>("the backend {} has no option but {}, and was given {}", choice.name,
                          kBufferSize, choice.options);
  }
  backend_ = std::make_unique<HostBackend>(
      setup, channel_, log_, Fabric::Plan{choice.name, world.address()}, choice.buffer_bytes);
}

Communicator::~Communicator() { release_backend(); }

bool Communicator::create_foreign_backend(Setup& setup, World::Impl& world,
                                          const BackendChoice& choice) {
  const auto cancel = std::make_shared<net::Event>();
  channel_.set_hooks({.abort = [cancel] { cancel->set(); }});
  const std::string prefix = setup.all_gather(fmt::format("{:016x}", random_token())).front();
  BackendRequest request{choice.name,    world.connect_store(prefix, cancel),
                         setup.rank(),   setup.size(),
                         choice.options, channel_.watcher().timeout()};
  if (!world.address().empty()) request.address = world.address();
  if (choice.factory) backend_ = choice.factory(request);
  if (!backend_) {
    const BackendEntry* entry = plugins::find_backend(choice.name);
    if (entry == nullptr) return false;
    backend_ = entry->create(request);
    check_invariant(backend_ != nullptr, "a plugin makes the backend that it offers");
  }

  device_ = backend_->device();
  channel_.set_hooks({.abort = [this, cancel] {
    cancel->set();
    backend_->abort();
  }});
  try {
    // Many backends connect at their first call, and need the store for it.
    backend_->barrier();
  } catch (const std::exception&) {
    release_backend();
    channel_.throw_if_stopped();
    throw;
  }
  return true;
}

void Communicator::close(const std::string& reason) {
  const auto lock = lock_out_callers(mutex_, [&] { interrupt(reason); });
  // An idle backend is destroyed without being aborted, so that it can finish what it has queued.
  release_backend();
  channel_.stop(reason);
}

void Communicator::release_backend() {
  channel_.set_hooks({});
  channel_.leave();
  backend_.reset();
}

int Communicator::enrol(const std::string& group) {
  const std::lock_guard lock(mutex_);
  return log_.enrol(group);
}

std::string Communicator::recent_calls(std::string_view indent) {
  const std::lock_guard lock(mutex_);
  return log_.describe(indent);
}

uint64_t Communicator::history() {
  const std::lock_guard lock(mutex_);
  return log_.history();
}

std::string Communicator::activity() const {
  if (group_ == nullptr) return "the making of group " + name_;
  return fmt::format("{} on group {}", log_.current().describe(), *group_);
}

void Communicator::fail_call(const std::exception& error) {
  Watcher& watcher = channel_.watcher();
  if (!channel_.stopped()) {
    // A platform's backend may notice a death before the watcher does, and not know whose it is.
    const bool foreign = dynamic_cast<HostBackend*>(backend_.get()) == nullptr;
    if (foreign) watcher.await_cause(channel_, std::nullopt);
    watcher.fail(foreign ? fmt::format("the backend of {} failed: {}",
                                       channel_.describe(channel_.rank()), error.what())
                         : error.what());
    channel_.stop(error.what());
  }
  const std::string& group = *std::exchange(group_, nullptr);
  if (watcher.failure() && !std::exchange(failure_logged_, true)) {
    log::warning("the last calls of rank {} on group {}:\n{}", watcher.rank(), group,
                 log_.describe("  "));
  }
  fail<CommError>("{} on group {}: {}", log_.current().title(), group, channel_.reason());
}

}  // namespace lockstep::comm

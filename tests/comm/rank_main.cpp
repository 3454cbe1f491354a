// One rank for the Python tests. It runs the commands in its arguments, or else those on its
// standard input, and answers each with a line: "ok RESULT" or "error TEXT".

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <sstream>

#include "base/env.h"
#include "base/error.h"
#include "conformance.h"
#include "lockstep/comm/coordinator.h"

namespace lockstep::comm {
namespace {

class Words {
 public:
  explicit Words(const std::string& line) : stream_(line) {}

  template <typename T = std::string>
  T next() {
    T word{};
    if (!(stream_ >> word)) fail("a command lacks an argument");
    return word;
  }

 private:
  std::istringstream stream_;
};

class Rank {
 public:
  std::string run(const std::string& line) {
    Words words(line);
    const std::string command = words.next();
    if (command == "join" || command == "stateless") return join(command, words);
    if (command == "store") return run_on_store(words);
    if (command == "fork") return fork_idle_child();
    if (command == "die_at_first_attempt") return die_at_first_attempt(words.next<int>());
    if (command == "device") return std::to_string(world_.value().device_index());
    if (command == "read") return coordinator_.value().queue().read().value_or("(end)");
    if (command == "write") {
      coordinator_.value().queue().write(words.next());
    } else if (command == "churn") {
      while (coordinator_.value().suspend()) coordinator_->resume();
    } else if (command == "close") {
      world_->close();
    } else {
      return run_on_group(command, words);
    }
    return "";
  }

 private:
  /// join BACKEND TIMEOUT
  std::string join(const std::string& command, Words& words) {
    const GroupOptions options{words.next()};
    Launch launch = read_launch_environment();
    launch.world.timeout = Seconds(words.next<double>());
    launch.world.warn_after = launch.world.timeout / 2;
    if (command == "stateless") {
      stateless_ = Group::stateless(launch.world, options);
      return fmt::format("{} {}/{} {}/{} attempt-{}", launch.launcher, stateless_->rank(),
                         stateless_->size(), launch.local_rank, launch.local_size,
                         env("TORCHELASTIC_RESTART_COUNT").value_or("0"));
    }
    world_.emplace(launch.world);
    coordinator_.emplace(
        *world_, Mesh(1, world_->size()).tp_groups(),
        CoordinatorOptions{.name = "tp", .device = options, .use_message_queue = true});
    return fmt::format("{} local", world_->local_ranks().size());
  }

  std::string run_on_group(const std::string& command, Words& words) {
    Group& group = stateless_ ? *stateless_ : coordinator_.value().device_group();
    if (command == "conformance") {
      check_conformance(group, /*seed=*/1, words.next<int>());
      return "";
    }
    if (command == "barrier") {
      group.barrier();
      return "";
    }
    // all_reduce|all_gather|flood COUNT int32|float32 sum|max
    const std::vector<int32_t> values(words.next<int>(), group.rank() + 1);
    const Dtype dtype = words.next() == "int32" ? Dtype::kI32 : Dtype::kF32;
    const ReduceOp op = words.next() == "sum" ? ReduceOp::kSum : ReduceOp::kMax;
    const auto input = TensorView::contiguous(values.data(), dtype, {std::ssize(values)});
    Tensor result;
    do {
      result = command == "all_gather" ? group.all_gather(input) : group.all_reduce(input, op);
    } while (command == "flood");
    return std::to_string(static_cast<const int32_t*>(result.data)[result.numel() - 1]);
  }

  std::string run_on_store(Words& words) {
    const std::string verb = words.next();
    if (verb == "serve") return std::to_string(server_.emplace().port());
    if (verb == "connect") {
      const int port = words.next<int>();
      store_ = connect_store("127.0.0.1", port, Seconds(words.next<double>()));
      return "";
    }
    const std::string key = words.next();
    if (verb == "get") return store_->get(key);
    if (verb == "contains") return fmt::format("{}", store_->contains(key));
    if (verb == "remove") return fmt::format("{}", store_->remove(key));
    if (verb == "add") return std::to_string(store_->add(key, words.next<int64_t>()));
    const std::string value = words.next();
    if (verb == "compare_set") return store_->compare_set(key, value, words.next());
    verb == "append" ? store_->append(key, value) : store_->set(key, value);
    return "";
  }

  /// Like a trainer's data loader, it holds on to every socket. It ends with the standard input.
  static std::string fork_idle_child() {
    if (::fork() != 0) return "";
    pollfd hang_up{STDIN_FILENO, 0, 0};  // Reading would take commands from the parent.
    ::poll(&hang_up, 1, /*timeout=*/-1);
    ::_exit(0);
  }

  std::string die_at_first_attempt(int rank) const {
    if (stateless_->rank() == rank && env("TORCHELASTIC_RESTART_COUNT") == "0") ::raise(SIGKILL);
    return "";
  }

  std::optional<StoreServer> server_;
  std::unique_ptr<Store> store_;
  std::optional<World> world_;
  std::optional<Coordinator> coordinator_;
  std::optional<Group> stateless_;
};

/// Returns whether the command succeeded.
bool answer(Rank& rank, const std::string& command) {
  std::string line;
  try {
    line = "ok " + rank.run(command);
  } catch (const std::exception& error) {
    line = std::string("error ") + error.what();
    std::ranges::replace(line, '\n', ' ');
  }
  std::cout << line + '\n' << std::flush;
  return line.starts_with("ok");
}

}  // namespace
}  // namespace lockstep::comm

int main(int argc, char** argv) {
  lockstep::comm::Rank rank;
  for (int i = 1; i < argc; ++i) {
    if (!lockstep::comm::answer(rank, argv[i])) return 1;
  }
  for (std::string line; argc == 1 && std::getline(std::cin, line);) {
    lockstep::comm::answer(rank, line);
  }
  return 0;
}

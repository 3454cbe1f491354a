#include "engine/processes/rank_life.h"

#include <thread>

#include "base/os/float_mode.h"
#include "engine/setup/platforms.h"
#include "engine/setup/served_model.h"
#include "lockstep/comm/message_queue.h"

namespace lockstep::engine {
namespace {

using worker::Command;
using worker::Report;

// Makes what `work` throws the job's failure, which wakes every thread of every rank.
void guard(comm::World& world, const std::function<void()>& work) {
  try {
    work();
  } catch (const CommError& error) {
    world.fail(error.what());
  } catch (const std::exception& error) {
    world.fail(fmt::format("{} failed: {}", world.describe(world.rank()), error.what()));
  }
}

// The queues between rank 0 and the leader of another replica.
struct Link {
  Link(comm::World& world, int leader)
      : commands(world, 0, {leader}, "commands"), reports(world, leader, {0}, "reports") {}

  comm::MessageQueue commands;
  comm::MessageQueue reports;
};

template <typename T>
void send_all(Mailbox<T>& from, comm::MessageQueue& to) {
  while (const std::optional<T> item = from.pop()) to.write(wire::encode(*item));
  to.close();
}

template <typename T>
void receive_all(comm::MessageQueue& from, Mailbox<T>& to) {
  while (const std::optional<std::string> bytes = from.read()) to.push(wire::decode<T>(*bytes));
}

// Separate threads pass on the other replicas' commands and reports, so that none of them waits for
// a step of this replica.
void lead_for_driver(comm::World& world, worker::Rank& rank, int replica_size, DriverPort& port) {
  std::deque<Link> links;
  for (int replica = 1; replica < std::ssize(port.commands); ++replica)
    links.emplace_back(world, replica * replica_size);
  std::vector<std::jthread> relays;
  guard(world, [&] {
    for (size_t i = 0; i < links.size(); ++i) {
      relays.emplace_back(guard, std::ref(world),
                          [&, i] { send_all(port.commands[i + 1], links[i].commands); });
      relays.emplace_back(guard, std::ref(world),
                          [&, i] { receive_all(links[i].reports, port.reports); });
    }
    rank.add_stats(port.first_stats);
    port.shares_experts = rank.shares_experts();
    port.on_ready(rank.plan());
    rank.lead(port.commands[0], [&](Report report) { port.reports.push(std::move(report)); });
  });
}

void lead_other_replica(comm::World& world, worker::Rank& rank, Mailbox<Command>& commands) {
  Link link(world, world.rank());
  const std::jthread relay([&] {
    guard(world, [&] { receive_all(link.commands, commands); });
    commands.close();
  });
  guard(world, [&] {
    rank.lead(commands, [&](const Report& report) { link.reports.write(wire::encode(report)); });
  });
}

void serve(comm::World& world, worker::Rank& rank, const EngineOptions& options, DriverPort* port,
           Mailbox<Command>& relayed) {
  if (!rank.is_leader()) {
    if (port != nullptr) port->on_ready(rank.plan());
    rank.follow();
  } else if (port != nullptr) {
    lead_for_driver(world, rank, options.replica_size(), *port);
  } else {
    lead_other_replica(world, rank, relayed);
  }
}

}  // namespace

void run_rank(comm::World& world, const EngineOptions& options, DriverPort* port) {
  const DefaultFloatMode float_mode;
  const auto own_tokenizer = [&] { return load_tokenizer(options); };
  Mailbox<Command> relayed;
  // The rank outlives the calls of guard(), so that its peers hear the cause of a failure before
  // they see its groups close.
  std::optional<worker::Rank> rank;
  std::exception_ptr refusal;
  guard(world, [&] {
    try {
      rank.emplace(world, options, make_platform, port != nullptr ? port->tokenizer : own_tokenizer,
                   port != nullptr ? &port->caller : nullptr);
    } catch (const InvalidArgument&) {
      refusal = std::current_exception();
    } catch (const ModelError&) {
      refusal = std::current_exception();
    }
  });
  if (refusal) std::rethrow_exception(refusal);
  if (rank) guard(world, [&] { serve(world, *rank, options, port, relayed); });
  if (const std::optional<std::string> cause = world.failure()) throw CommError(*cause);
}

}  // namespace lockstep::engine

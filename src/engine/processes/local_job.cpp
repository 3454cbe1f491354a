#include "engine/processes/local_job.h"

#include "base/os/log.h"
#include "engine/processes/rank_life.h"
#include "engine/setup/remote_model.h"
#include "worker/peers/agreement.h"

namespace lockstep::engine {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct Assignment {
  std::string version = LOCKSTEP_VERSION;
  EngineOptions options;
  comm::WorldOptions world;
};

// A worker sets the world's timeouts and callback itself.
void wire_fields(auto& a, Assignment& m) {
  a(m.version, m.options, m.world.host, m.world.port, m.world.prefix, m.world.rank, m.world.size,
    m.world.serve_store, m.world.secret);
}

int ranks_per_process(int ranks, const comm::Launch& launch) {
  if (ranks % launch.world.size != 0) {
    fail<InvalidArgument>(
        "{} started {} processes, but that must divide data_parallel_size x "
        "pipeline_parallel_size x tensor_parallel_size, which is {}",
        launch.launcher, launch.world.size, ranks);
  }
  return ranks / launch.world.size;
}

void find_model(comm::World& world, EngineOptions& options) {
  auto refusal = worker::attempt([&] { find_folders_on_this_host(options); });
  if (!refusal) return;
  refusal->cause = fmt::format("{}: {}", world.describe(world.rank()), refusal->cause);
  worker::Rank::refuse(world, *refusal);
}

}  // namespace

LocalJob::LocalJob(const EngineOptions& options,
                   std::function<void(const std::string&)> on_failure) {
  const int ranks = options.world_size();
  int own_ranks = ranks;
  comm::WorldOptions world;
  if (options.external_launcher) {
    const comm::Launch launch = comm::read_launch_environment();
    own_ranks = ranks_per_process(ranks, launch);
    world = launch.world;
    world.rank *= own_ranks;
  } else if (const auto& rendezvous = options.rendezvous) {
    own_ranks = ranks / rendezvous->processes;
    world = {.host = rendezvous->host,
             .port = rendezvous->port,
             .rank = rendezvous->process * own_ranks,
             .prefix = rendezvous->prefix,
             .secret = rendezvous->secret};
  } else if (options.distributed_executor_backend == ExecutorBackend::kRay) {
    own_ranks = 1;
    world.host = ray_.emplace(options).host();
    serve_store(world);
  } else if (ranks > 1) {
    serve_store(world);
  }
  world.size = ranks;
  world.timeout = comm::Seconds(options.timeout);
  world.on_failure = std::move(on_failure);
  world_.emplace(world, comm::World::Deferred{});

  if (ray_) start_on_ray(options, world);
  Assignment assignment{.options = options, .world = world};
  for (int i = 1; i < own_ranks; ++i) {
    ++assignment.world.rank;
    if (options.first_device) assignment.options.first_device = *options.first_device + i;
    workers_.emplace_back(assignment.world.rank, wire::encode(assignment),
                          [this](const std::string& cause) { world_->fail(cause); });
  }
}

void LocalJob::serve_store(comm::WorldOptions& world) {
  world.secret = comm::random_secret();
  world.port = store_.emplace(world.host, 0, world.secret).port();
  world.serve_store = false;
}

void LocalJob::start_on_ray(const EngineOptions& options, const comm::WorldOptions& world) {
  Assignment assignment{.world = world};
  std::vector<std::string> assignments;
  for (int rank = 1; rank < world.size; ++rank) {
    assignment.world.rank = rank;
    assignment.options = ray_->options_of(rank, options);
    assignments.push_back(wire::encode(assignment));
  }
  ray_->start(assignments, [this](const std::string& cause) { world_->fail(cause); });
}

LocalJob::~LocalJob() {
  const auto deadline = Clock::now() + (world_->failure() ? 200ms : 5000ms);
  world_->close();
  for (WorkerProcess& worker : workers_) worker.wait_until(deadline);
}

void LocalJob::run_own_rank(const EngineOptions& options, DriverPort* port) {
  try {
    world_->connect();
    run_rank(*world_, ray_ ? ray_->options_of(0, options) : options, port);
  } catch (const CommError& error) {
    throw EngineError(explain_failure().value_or(error.what()));
  }
}

std::optional<std::string> LocalJob::explain_failure() {
  std::optional<std::string> cause = world_->failure();
  if (!cause) return std::nullopt;
  if (ray_) return ray_->explain(*cause, *world_);
  const auto deadline = Clock::now() + 100ms;
  for (WorkerProcess& worker : workers_) {
    const std::optional<std::string> death = worker.wait_until(deadline);
    if (death && *death != *cause) return fmt::format("{}; {}", *cause, *death);
  }
  return cause;
}

int run_worker(std::string_view assignment) {
  try {
    auto [version, options, world_options] = wire::decode<Assignment>(assignment);
    if (version != LOCKSTEP_VERSION)
      fail("it is version {}, its parent {}", LOCKSTEP_VERSION, version);
    world_options.timeout = comm::Seconds(options.timeout);
    comm::World world(world_options);
    try {
      if (options.distributed_executor_backend == ExecutorBackend::kRay) find_model(world, options);
      run_rank(world, options);
    } catch (const std::exception& error) {
      log::debug("rank {} gives up: {}", world.rank(), error.what());
      return kWorkerGaveUp;
    }
    return 0;
  } catch (const std::exception& error) {
    log::error("a worker cannot start: {}", error.what());
    return 1;
  }
}

}  // namespace lockstep::engine

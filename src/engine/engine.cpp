#include "lockstep/engine.h"

#include <random>

#include "base/hash.h"
#include "base/os/log.h"
#include "engine/engine_impl.h"
#include "engine/setup/options.h"
#include "engine/setup/platform_choice.h"
#include "weights/hub/hub_cache.h"

namespace lockstep {
namespace {

// 53 bits, so that every JSON reader keeps a seed exact.
int64_t to_seed(uint64_t bits) { return static_cast<int64_t>(bits >> 11); }

// A batch job stores this in its resume file, so the formula must not change.
uint64_t digest_of_images(const worker::Submit& request) {
  uint64_t digest = 0;
  for (const auto& image : request.images) digest = hash_combine(digest, image.hash.low);
  return digest;
}

int64_t choose_seed(const EngineOptions& options) {
  if (options.seed) return *options.seed;
  std::random_device entropy;
  const int64_t seed = to_seed(std::uniform_int_distribution<uint64_t>()(entropy));
  log::info("the seed is {}", seed);
  return seed;
}

// Each stream counts in a range of its own.
uint64_t first_seed_index(const EngineOptions& options) {
  const bool leads_a_replica = options.rendezvous && options.data_parallel_size > 1;
  const uint64_t stream =
      options.seed_stream.value_or(leads_a_replica ? options.rendezvous->process : 0);
  return stream << 40;
}

// A process that cannot start still joins the job to tell the others why. Otherwise they would wait
// for it until the timeout.
EngineOptions resolve_for_job(const EngineOptions& options) {
  if (!options.external_launcher && !options.rendezvous) return engine::resolve_options(options);
  engine::validate_layout(options);
  EngineOptions resolved;
  const auto refusal = worker::attempt([&] { resolved = engine::resolve_options(options); });
  if (!refusal) return resolved;
  log::warning("this process cannot start, and waits to tell the others: {}", refusal->cause);
  engine::LocalJob job(options, nullptr);
  try {
    job.world().connect();
    worker::Rank::refuse(job.world(), *refusal);
  } catch (const CommError&) {
    refusal->raise();
  }
}

}  // namespace

Engine::Impl::Impl(EngineOptions resolved)
    : options(std::move(resolved)),
      model(std::async(std::launch::async, [this] { return engine::ServedModel(options); })),
      driver(options, [loading = model] { return loading.get().tokenizer(); }),
      intake(options, driver.plan(), model.get().tokenizer(), model.get().eos_tokens()),
      model_sampling(options.model, options.generation_config),
      seed(choose_seed(options)),
      next_seed_index(first_seed_index(options)) {
  model.get().check_files_unchanged();
  if (options.load_format != LoadFormat::kDummy) commit = {0, weights::commit_of(options.model)};
  if (!commit.second.empty()) log::info("the model's commit is {}", commit.second);
}

worker::Submit Engine::Impl::accept(Request request) {
  const auto origin = dispatcher().origin_of(request.lora);
  return intake.accept(std::move(request), origin.get());
}

Engine::Engine(const EngineOptions& options)
    : impl_(std::make_shared<Impl>(resolve_for_job(options))) {
  engine::point_out_gpu(options);
  for (const auto& [name, source] : options.lora_modules) load_adapter(name, source);
  impl_->has_started = true;
}

Engine::~Engine() { impl_->driver.shutdown(); }

RequestId Engine::submit(Request request, OutputCallback on_output, uint64_t* images_read) {
  if (!on_output) fail<InvalidArgument>("the output callback is empty");
  const std::optional<uint64_t> seed_index = request.seed_index;
  worker::Submit accepted = impl_->accept(std::move(request));
  if (images_read != nullptr) *images_read = digest_of_images(accepted);
  if (!accepted.params.seed) {
    const uint64_t index = seed_index ? *seed_index : take_seed_index();
    accepted.params.seed = to_seed(hash_combine(impl_->seed, index));
  }
  return impl_->dispatcher().submit(std::move(accepted), std::move(on_output));
}

uint64_t Engine::images_digest(Request request) const {
  return digest_of_images(impl_->accept(std::move(request)));
}

std::vector<RequestOutput> Engine::generate(std::vector<Request> requests) {
  std::vector<OutputStream> streams;
  streams.reserve(requests.size());
  for (Request& request : requests) streams.push_back(submit(std::move(request)));
  std::vector<RequestOutput> outputs;
  outputs.reserve(streams.size());
  for (OutputStream& stream : streams) outputs.push_back(stream.collect());
  return outputs;
}

void Engine::abort(RequestId id) { impl_->dispatcher().abort(id); }

SamplingParams Engine::default_params(bool is_chat, SamplingParams params) const {
  return impl_->model_sampling.apply(is_chat, std::move(params));
}

int64_t Engine::decoding_bytes(const Request& request) const {
  return impl_->intake.decoding_bytes(request);
}

std::vector<TokenId> Engine::tokenize(std::string_view text, bool add_special_tokens) const {
  return impl_->intake.tokenizer().encode(text, add_special_tokens);
}

std::vector<TokenId> Engine::tokenize_prompt(std::string_view text, bool add_special_tokens,
                                             bool will_be_truncated) const {
  return impl_->intake.tokenize(text, add_special_tokens, will_be_truncated);
}

std::string Engine::detokenize(std::span<const TokenId> tokens, bool skip_special_tokens) const {
  for (const TokenId token : tokens) impl_->intake.check_token(token, "the list");
  return impl_->intake.tokenizer().decode(tokens, skip_special_tokens);
}

std::string Engine::token_bytes(TokenId token) const {
  impl_->intake.check_token(token, "the call");
  return impl_->intake.tokenizer().bytes_of(token);
}

std::string Engine::apply_chat_template(const Chat& chat, const std::string& lora) const {
  return impl_->intake.render(chat, impl_->dispatcher().origin_of(lora).get());
}

std::vector<TokenId> Engine::tokenize_chat(const Chat& chat, const std::string& lora) const {
  return impl_->intake.tokenize(chat, impl_->dispatcher().origin_of(lora).get());
}

TokenizerInfo Engine::tokenizer_info() const { return impl_->intake.tokenizer_info(); }
const EnginePlan& Engine::plan() const { return impl_->driver.plan(); }
std::vector<std::string> Engine::model_files() const { return impl_->model.get().files(); }

std::string Engine::path_of_model_file(const std::string& name) const {
  return impl_->model.get().path_of(name);
}

void Engine::check_model_files() const {
  impl_->model.get().check_files_unchanged();
  for (const auto& [name, adapter] : impl_->dispatcher().status().adapters) {
    if (!adapter.info.folder.empty()) adapter.origin->stamps.check_unchanged();
  }
}

int64_t Engine::seed() const { return impl_->seed; }
uint64_t Engine::take_seed_index() { return impl_->next_seed_index++; }
EngineStats Engine::stats() const { return impl_->dispatcher().stats(); }
void Engine::check_health() const { impl_->dispatcher().check_health(); }
void Engine::check_serving() const { impl_->dispatcher().check_serving(); }

void Engine::poll_while_waiting_for_replicas(std::function<void()> poll) {
  impl_->driver.poll_while_waiting_for_replicas(std::move(poll));
}

void Engine::shutdown() {
  if (const auto interruption = impl_->driver.shutdown()) std::rethrow_exception(interruption);
}

void follow_engine(const EngineOptions& options) {
  if (!options.external_launcher) fail<InvalidArgument>("follow_engine() needs external_launcher");
  const EngineOptions resolved = resolve_for_job(options);
  engine::LocalJob job(resolved, nullptr);
  if (job.world().rank() == 0) {
    fail<InvalidArgument>(
        "the first launched process constructs the Engine; only the others follow it");
  }
  job.run_own_rank(resolved, nullptr);
}

std::optional<std::string> run_placed_rank(int rank, std::string_view assignment) {
  engine::WorkerProcess worker(rank, assignment, [](const std::string& /*cause*/) {});
  return worker.wait_until(engine::WorkerProcess::Deadline::max());
}

}  // namespace lockstep
